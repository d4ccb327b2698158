#!/usr/bin/env bash
# Teaches SmolLM2-135M-Instruct to answer word problems. Arguments go to `ferl train`.
# METHOD is grpo (the default), ppo, dapo, spin or lora.
set -euo pipefail
cd "$(dirname "$0")/../.."

method=${METHOD:-grpo}
case $method in
    grpo | ppo | dapo | spin) recipe=$method ;;
    lora) recipe=grpo ;;
    *) echo "error: METHOD is $method; choose grpo, ppo, dapo, spin or lora" >&2 && exit 2 ;;
esac

mkdir -p runs
run=$(mktemp -d "runs/$method-$(date +%Y%m%d-%H%M)-XXX")

python3 examples/word_problems.py "$run/data"

ferl train --recipe "$recipe" "examples/demo/$method.yaml" \
    data.train_files="$run/data/train.jsonl" \
    data.val_files="$run/data/test.jsonl" \
    trainer.default_local_dir="$run" \
    trainer.rollout_data_dir="$run/rollouts" \
    trainer.validation_data_dir="$run/validation" \
    "$@"

python3 examples/before_and_after.py "$run"
echo
ferl report "$run" --output "$run/report.html"
