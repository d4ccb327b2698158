# VAGEN: PPO on agents that see a new picture at every turn. Each row names an environment and a seed.
data:
  train_batch_size: 128
  max_prompt_length: 9000 # The system prompt and the first observation.
  max_response_length: 8000 # All that follows them.
rollout:
  agent:
    default_agent_loop: gym_agent # Plays the row's environment, from env_registry or ferl's own.
algorithm:
  adv_estimator: gae # bi_level_gae for VAGEN-Full, and no_concat_gae for one row a turn.
