#!/usr/bin/env bash
# Two steps on Sokoban and FrozenLake, which show the mechanics. Arguments go to `ferl train`.
set -euo pipefail
cd "$(dirname "$0")/../.."

mkdir -p runs
run=$(mktemp -d "runs/vagen-$(date +%Y%m%d-%H%M)-XXX")

ferl train --recipe vagen examples/vagen/ppo.yaml \
    data.train_files=examples/vagen/train.yaml \
    data.val_files=examples/vagen/test.yaml \
    trainer.default_local_dir="$run" \
    trainer.rollout_data_dir="$run/rollouts" \
    "$@"
