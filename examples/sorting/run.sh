#!/usr/bin/env bash
# Teaches SmolVLM-256M-Instruct to sort shapes by their colour. Arguments go to `ferl train`.
# With BLANK=1 every picture is white, and the score must stay at one in four.
set -euo pipefail
cd "$(dirname "$0")/../.."

mkdir -p runs
run=$(mktemp -d "runs/sorting-$(date +%Y%m%d-%H%M)-XXX")

python3 examples/sorting/task.py "$run/data" ${BLANK:+--blank}

ferl train --recipe grpo examples/sorting/grpo.yaml \
    data.train_files="$run/data/train.jsonl" \
    data.val_files="$run/data/test.jsonl" \
    trainer.default_local_dir="$run" \
    trainer.rollout_data_dir="$run/rollouts" \
    trainer.validation_data_dir="$run/validation" \
    "$@"

ferl report "$run" --output "$run/report.html"
