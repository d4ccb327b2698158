# VAGEN-Full's estimator on pictures of two games. run.sh adds the paths.
data:
  train_batch_size: 4
  max_prompt_length: 768
  max_response_length: 256
  mm_processor_kwargs:
    do_image_splitting: false # One tile of 64 tokens for a board, and not 17.

model:
  path: HuggingFaceTB/SmolVLM-256M-Instruct

actor:
  freeze_vision_tower: true

critic:
  freeze_vision_tower: true

algorithm:
  adv_estimator: bi_level_gae
  high_level_gamma: 0.95

trainer:
  total_training_steps: 2
  val_before_train: false
  test_freq: ${trainer.total_training_steps}
