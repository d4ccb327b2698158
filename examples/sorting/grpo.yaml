# GRPO on pictures, sized for a laptop's CPU. run.sh adds the paths of the data and the run.
data:
  # Every step has all the pictures, so the frozen tower computes each once in the run.
  train_batch_size: 16
  max_prompt_length: 128
  max_response_length: 3
  seed: 1
  # One tile for each picture. The processor's default is 17.
  mm_processor_kwargs:
    do_image_splitting: false
    size: {longest_edge: 512}

model:
  path: HuggingFaceTB/SmolVLM-256M-Instruct

rollout:
  # A high temperature keeps every bin in play.
  n: 16
  temperature: 1.5

actor:
  # The tower's backward pass would be most of a step.
  freeze_vision_tower: true
  optim:
    lr: 5.0e-6

algorithm:
  adv_estimator: grpo

reward:
  custom_reward_function:
    path: examples/sorting/task.py

trainer:
  project_name: ferl
  experiment_name: sorting
  total_training_steps: 30
  val_before_train: true
  test_freq: ${trainer.total_training_steps}
