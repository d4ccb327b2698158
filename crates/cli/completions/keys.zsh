_ferl_settings() {
    local -a keys
    if compset -P 1 '*='; then
        _files
        return
    fi
    case $curcontext in
        *-sft:*) keys=(@SFT_KEYS@) ;;
        *) keys=(@TRAIN_KEYS@) ;;
    esac
    _alternative 'keys:setting:compadd -S "=" -a keys' 'files:settings file:_files -g "*.y(a|)ml"'
}
