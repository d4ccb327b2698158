use serde_json::{Value, json};

use super::*;
use crate::*;

#[test]
fn the_last_value_wins_with_or_without_the_prefix() {
    assert_eq!(settings("rollout.n=2 actor_rollout_ref.rollout.n=3").rollout.n, 3);
    assert_eq!(settings("actor_rollout_ref.rollout.n=oops ++rollout.n=4").rollout.n, 4);
    assert_eq!(settings("rollout.n=4 ~actor_rollout_ref.rollout.n").rollout.n, 1);
    assert_eq!(
        settings("actor.optim={lr:0.5,betas:[0.8,0.9]} actor.optim.lr=1").actor.optim.betas,
        [0.8, 0.9]
    );
}

#[test]
fn values_take_their_fields_types() {
    let Settings { data, model, actor, rollout, algorithm, trainer, .. } = settings(
        "data.train_files=a\\,b.parquet data.val_files=null data.seed=0 data.train_batch_size=1e3 \
         model.target_modules=[q_proj,v_proj] model.exclude_modules=.*mlp.* actor.kl_loss_type=k3+ \
         rollout.top_k=-1 rollout.dtype=bf16 trainer.logger=swanlab trainer.save_freq=0 \
         trainer.experiment_name=7 trainer.device=cuda:1 \
         algorithm.rollout_correction.rollout_is_threshold=0.5_2.0 \
         algorithm.rollout_correction.rollout_rs='token_k1,seq_max_k2' \
         algorithm.rollout_correction.rollout_rs_threshold='0.5_2,3'",
    );
    assert_eq!(data.train_files, [std::path::Path::new("a,b.parquet")]);
    assert_eq!((data.val_files.len(), data.seed, data.train_batch_size), (0, Some(0), 1000));
    assert_eq!(model.target_modules, Modules::Names(vec!["q_proj".into(), "v_proj".into()]));
    assert_eq!(model.exclude_modules, Some(Modules::Pattern(".*mlp.*".into())));
    assert_eq!(actor.kl_loss_type, KlEstimator { kind: KlKind::K3, straight_through: true });
    assert_eq!((rollout.top_k, rollout.dtype), (None, Some(Dtype::Bfloat16)));
    assert_eq!((trainer.save_freq, trainer.device), (None, Device::Cuda(1)));
    assert_eq!(trainer.logger, ["swanlab"]);
    assert_eq!(trainer.default_local_dir.to_str(), Some("checkpoints/verl_examples/7"));
    let correction = algorithm.rollout_correction;
    let band = Threshold { lower: Some(0.5), upper: 2.0 };
    assert_eq!(correction.rollout_is_threshold, Some(band));
    assert_eq!(correction.rollout_rs, [RejectionCriterion::TokenK1, RejectionCriterion::SeqMaxK2]);
    assert_eq!(correction.rollout_rs_threshold, [band, Threshold { lower: None, upper: 3.0 }]);
}

#[test]
fn a_tilde_is_the_home_folder() {
    let home = std::env::home_dir().unwrap();
    let Settings { data, model, critic, .. } = settings("data.train_files=[~/a,~b] model.path=~/m");
    assert_eq!(data.train_files, [home.join("a"), "~b".into()]);
    assert_eq!(Some(model.path.as_str()), home.join("m").to_str());
    assert_eq!(critic.model.path, model.path);
}

#[test]
fn defaults_follow_other_keys_unless_given() {
    let Settings { actor, critic, reward, .. } = settings(
        "actor.clip_ratio=0.1 actor.clip_ratio_high=0.3 actor.ppo_epochs=2 actor.shuffle=true critic.shuffle=false \
         actor.loss_agg_mode=token-sum actor.loss_scale_factor=8 actor.ppo_mini_batch_size=3 rollout.response_length=99",
    );
    assert_eq!((actor.clip_ratio_low, actor.clip_ratio_high), (0.1, 0.3));
    assert_eq!((critic.ppo_epochs, critic.shuffle, critic.ppo_mini_batch_size), (2, false, 3));
    assert_eq!(
        (critic.loss_agg_mode, critic.loss_scale_factor),
        (LossAggMode::TokenSum, Some(8.0))
    );
    assert_eq!(
        (reward.reward_kwargs.max_resp_len, reward.reward_kwargs.overlong_buffer_cfg.len),
        (99, 20)
    );
    assert_eq!(
        settings("actor.clip_ratio=0.1 actor.clip_ratio_low=null").actor.clip_ratio_low,
        0.1
    );

    let mut plain = settings("");
    (plain.model.path, plain.critic.model.path) = Default::default();
    assert_eq!(plain, Settings::default());
}

#[test]
fn a_mini_batch_shrinks_to_the_batch_unless_it_was_given() {
    let small = settings("data.train_batch_size=12");
    assert_eq!((small.actor.ppo_mini_batch_size, small.critic.ppo_mini_batch_size), (12, 12));
    let line = "data.train_batch_size=12 actor.ppo_mini_batch_size=64";
    assert_problem(&sources(line), &["actor.ppo_mini_batch_size: 64", "(12, 6, 4, 3)"]);
    assert_eq!(
        resolved::<Settings>(&with_recipe("spin", line)).settings.actor.ppo_mini_batch_size,
        12
    );
    let line = "data.train_batch_size=12 critic.ppo_mini_batch_size=64";
    assert_problem(&sources(line), &["critic.ppo_mini_batch_size: 64"]);
    assert_eq!(
        resolved::<Settings>(&with_recipe("grpo", line)).settings.critic.ppo_mini_batch_size,
        12
    );
}

#[test]
fn overrides_win_over_recipes() {
    let line = "rollout.n=3 reward_model.reward_manager=batch actor.optim.lr_warmup_steps_ratio=0.1 ~algorithm.filter_groups";
    let Settings { actor, rollout, algorithm, reward, .. } =
        resolved(&with_recipe("dapo", line)).settings;
    assert_eq!((rollout.n, reward.reward_manager.name), (3, RewardManager::Batch));
    assert_eq!((actor.clip_ratio_high, actor.optim.lr_warmup_steps), (0.28, None));
    assert_eq!(algorithm.filter_groups, FilterGroupsSettings::default());
    for recipe in recipe_names() {
        let Resolved::<Settings> { inert, renamed, .. } = resolved(&with_recipe(recipe, ""));
        assert_eq!((inert, renamed), (vec![], vec![]));
    }
}

#[test]
fn old_names_work_and_are_noted() {
    let Resolved::<Settings> { settings, inert, renamed, .. } = resolved(&sources(
        "actor.optim.clip_grad=3 actor_rollout_ref.actor.grad_clip=2 +trainer.remove_previous_ckpt_in_save=True \
         +custom_reward_function.reward_kwargs.a=1 +reward.custom_reward_function.reward_kwargs.b.c=2 \
         actor_rollout_ref.rollout.mode=sync critic.model.fsdp_config.offload_policy=true trainer.default_hdfs_dir=null",
    ));
    assert_eq!(settings.actor.optim.clip_grad, 2.0);
    assert_eq!(
        (settings.trainer.max_actor_ckpt_to_keep, settings.trainer.max_critic_ckpt_to_keep),
        (Some(1), Some(1))
    );
    assert_eq!(
        Value::from(settings.reward.custom_reward_function.reward_kwargs),
        json!({"a": 1, "b": {"c": 2}})
    );
    assert_eq!(renamed[0].to_string(), "actor.grad_clip is read as actor.optim.clip_grad");
    assert_eq!(inert, ["rollout.mode", "critic.model.fsdp_config.offload_policy"]);

    let off =
        super::settings("trainer.max_actor_ckpt_to_keep=3 trainer.remove_previous_ckpt=false");
    assert_eq!(off.trainer.max_actor_ckpt_to_keep, Some(3));
}

#[test]
fn a_key_whose_switch_is_off_is_listed_as_having_no_effect() {
    for (argument, switch) in [
        ("model.lora_alpha=32", "model.lora_rank=8"),
        ("model.target_modules=q_proj", "model.lora_rank=8"),
        ("data.gen_batch_size=8", "algorithm.filter_groups.enable=true"),
        ("actor.kl_loss_coef=0.1", "actor.use_kl_loss=true"),
        ("algorithm.kl_ctrl.kl_coef=0.001", "algorithm.use_kl_in_reward=true"),
        ("custom_reward_function.name=f", "custom_reward_function.path=a.py"),
        ("reward_model.model.path=r", "reward_model.enable=true"),
    ] {
        let inert = |line: &str| resolved::<Settings>(&sources(line)).inert;
        assert_eq!(inert(argument), [argument.split_once('=').unwrap().0]);
        assert_eq!(inert(&format!("{argument} {switch}")), [""; 0]);
    }
}

#[test]
fn a_reward_model_wins_over_a_recipes_filter_metric() {
    let line = "reward_model.enable=true reward_model.model.path=r";
    let Settings { algorithm, .. } = resolved(&with_recipe("dapo", line)).settings;
    assert_eq!(algorithm.filter_groups.metric, "reward");
}

#[test]
fn offloading_the_optimiser_is_no_other_optimiser() {
    let line = "+actor.optim.override_optimizer_config={optimizer_cpu_offload:true,optimizer_offload_fraction:1}";
    assert_eq!(resolved::<Settings>(&sources(line)).inert.len(), 2);
}

#[test]
fn free_form_mappings_merge() {
    let line = "+model.override_config={rope_scaling:{type:yarn},'a.b':1,gone:1} \
                +model.override_config.rope_scaling.factor=4.0 +model.override_config.window=null \
                +model.override_config.same=${.rope_scaling.factor} ~model.override_config.gone";
    let expected = json!({"rope_scaling": {"type": "yarn", "factor": 4.0}, "a.b": 1, "window": null, "same": 4.0});
    assert_eq!(Value::from(settings(line).model.override_config), expected);
}

#[test]
fn only_the_batch_manager_hands_on_its_kwargs() {
    let line = "+reward_model.reward_kwargs.strict=true +reward.reward_kwargs.max_resp_len=9";
    assert_eq!(resolved::<Settings>(&sources(line)).inert, ["reward_model.reward_kwargs.strict"]);
    let batch =
        resolved::<Settings>(&sources(&format!("{line} reward_model.reward_manager=batch")));
    assert_eq!(
        Value::from(batch.settings.reward.custom_reward_function.reward_kwargs),
        json!({"strict": true})
    );
    assert!(batch.inert.is_empty());
}

#[test]
fn references_see_final_values() {
    let Settings { data, actor, rollout, trainer, .. } = settings(
        "trainer.experiment_name=n${actor_rollout_ref.rollout.n}-${..actor.optim.betas[1]} rollout.n=${vars.n} +vars.n=5 \
         data.max_prompt_length=${.max_response_length} rollout.response_length=7 actor.ppo_epochs=${oc.select:nothing,${rollout.n}} \
         trainer.project_name=${oc.env:CARGO_PKG_NAME}/${oc.env:FERL_UNSET,x}/\\${y} +size=3 rollout.max_model_len=${size}",
    );
    assert_eq!((data.max_prompt_length, actor.ppo_epochs, rollout.n), (7, 5, 5));
    assert_eq!(trainer.experiment_name, "n5-0.999");
    assert_eq!(trainer.project_name, "ferl-config/x/${y}");
}

#[test]
fn python_values_are_nested_or_dotted() {
    let values =
        json!({"actor": {"optim.lr": 0.5}, "actor_rollout_ref.rollout": {"n": 3, "seed": 1}});
    let sources =
        Sources { values: values.as_object().unwrap().clone(), ..sources("rollout.seed=2") };
    let Settings { actor, rollout, .. } = resolved(&sources).settings;
    assert_eq!((actor.optim.lr, rollout.n, rollout.seed), (0.5, 3, 2));
}

#[test]
fn sft_takes_new_and_old_keys() {
    let line = "engine=fsdp optim=fsdp model=hf_model engine.dtype=float32 engine.vpp=2 model.partial_pretrain=old optim.lr_scheduler=cosine \
                data.prompt_key=extra_info data.prompt_dict_keys=['question'] data.response_key=answer trainer.save_freq=after_each_epoch";
    let Resolved::<SftSettings> { settings, inert, .. } = resolved(&sources(line));
    assert_eq!((settings.model.path.as_str(), settings.optim.lr), ("old", 1e-5));
    assert_eq!(
        (settings.optim.lr_scheduler_type, settings.engine.dtype),
        (Schedule::Cosine, Some(Dtype::Float32))
    );
    assert_eq!(settings.trainer.save_freq.map(|period| period.steps(7)), Some(7));
    assert_eq!(inert, ["engine", "optim", "model", "engine.vpp"]);
    for line in ["engine.dtyp=float32", "rollout.n=2", "data.prompt_key=q"] {
        assert!(resolve::<SftSettings>(&sources(line)).is_err(), "{line}");
    }
}
