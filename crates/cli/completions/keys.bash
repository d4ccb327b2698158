
# Adds the keys of the settings to what `_ferl` offers. With no reply, bash offers files.
_ferl_with_keys() {
    local keys word=${COMP_LINE:0:COMP_POINT}
    word=${word##*[[:space:]]}
    COMPREPLY=()
    [[ $word == *=* ]] && return
    _ferl "$@"
    [[ $word == -* ]] && return
    [[ ${COMPREPLY[0]-} == -* ]] && mapfile -t COMPREPLY < <(printf '%s\n' "${COMPREPLY[@]}" | grep -v '^-')
    case $COMP_CWORD,${COMP_WORDS[1]},$3 in
        1,* | *,--recipe | *,--config-*) return ;;
        *,train,* | *,eval,*) keys="@TRAIN_KEYS@" ;;
        *,sft,*) keys="@SFT_KEYS@" ;;
        *) return ;;
    esac
    mapfile -t COMPREPLY < <(compgen -S = -W "$keys" -- "$word" && compgen -f -X '!*.y*ml' -- "$word")
    [[ ${COMPREPLY[*]-} == *= ]] && compopt -o nospace
    return 0
}
complete -F _ferl_with_keys -o bashdefault -o default ferl
