complete -c ferl -n "__fish_ferl_using_subcommand train eval" -a "(printf '%s=\n' @TRAIN_KEYS@)"
complete -c ferl -n "__fish_ferl_using_subcommand sft" -a "(printf '%s=\n' @SFT_KEYS@)"
