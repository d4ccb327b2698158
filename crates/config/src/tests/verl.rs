//! verl's own keys and defaults, and its users' commands.

use serde_json::{Value, json};

use super::*;
use crate::keys::Class;
use crate::schema::{pick, place};
use crate::{RewardManager, SftSettings};

/// `key=default` for each key of verl 0.9.1's trainers, and for those that only 0.7.0 has.
const TRAIN: &str = include_str!("../../testdata/train-0.9.1.txt");
const OLD_TRAIN: &str = include_str!("../../testdata/train-only-in-0.7.0.txt");
const SFT: &str = include_str!("../../testdata/sft-0.9.1.txt");

fn keys(list: &str) -> impl Iterator<Item = (&str, Value)> {
    let pairs = list.lines().map(|line| line.split_once('=').unwrap());
    pairs.map(|(key, text)| (key, serde_json::from_str(text).unwrap_or(text.into())))
}

/// Resolves a YAML file that holds every key of `list`, and then `line`.
fn whole_config<T: Command + PartialEq + std::fmt::Debug>(list: &str, line: &str) -> T {
    let mut tree = Value::Null;
    keys(list).for_each(|(key, value)| *place(&mut tree, key) = value);
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, crate::yaml::write(&tree)).unwrap();
    resolved(&Sources { file: Some(file.path().into()), ..sources(line) }).settings
}

/// The keys on which the two differ.
fn differences<T: Command>(ours: &T, theirs: &T) -> String {
    let (ours, theirs) = (json!(ours), json!(theirs));
    let keys = T::vocabulary().fields.into_iter().map(|field| field.key);
    keys.filter(|key| pick(&ours, key) != pick(&theirs, key)).collect::<Vec<_>>().join(" ")
}

#[test]
fn our_defaults_are_verls_but_for_paths_hints_loggers_and_the_format() {
    for list in [TRAIN.to_owned(), format!("{TRAIN}{OLD_TRAIN}")] {
        assert_eq!(
            differences(&settings(""), &whole_config(&list, "")),
            "data.train_files data.val_files model.enable_gradient_checkpointing \
             actor.use_dynamic_bsz actor.ppo_max_token_len_per_gpu \
             rollout.dtype rollout.max_num_seqs rollout.max_num_batched_tokens \
             rollout.gpu_memory_utilization rollout.tensor_model_parallel_size \
             rollout.n_gpus_per_node rollout.checkpoint_engine.update_weights_bucket_megabytes \
             rollout.agent.num_workers rollout.multi_turn.format \
             critic.use_dynamic_bsz critic.ppo_max_token_len_per_gpu \
             critic.model.path critic.model.enable_gradient_checkpointing reward.num_workers \
             trainer.logger trainer.device trainer.nnodes trainer.n_gpus_per_node \
             trainer.v1.sampler.max_off_policy_strategy \
             trainer.v1.separate_async.parameter_sync_step ray_kwargs.ray_init.runtime_env"
        );
    }
    assert_eq!(
        differences::<SftSettings>(&resolved(&sources("")).settings, &whole_config(SFT, "")),
        "data.train_files data.micro_batch_size_per_gpu data.use_dynamic_bsz data.max_token_len_per_gpu \
         model.enable_gradient_checkpointing engine.dtype \
         trainer.logger trainer.device trainer.nnodes trainer.n_gpus_per_node"
    );
}

#[test]
fn overrides_reach_through_verls_whole_config() {
    let line = "data.max_prompt_length=7 rollout.response_length=9 actor.ppo_epochs=3 critic.ppo_micro_batch_size=2 \
                reward_model.reward_manager=dapo";
    let Settings { data, critic, reward, .. } = whole_config(&format!("{TRAIN}{OLD_TRAIN}"), line);
    assert_eq!((data.max_prompt_length, data.max_response_length), (7, 9));
    assert_eq!((critic.ppo_epochs, critic.ppo_micro_batch_size_per_gpu), (3, Some(2)));
    assert_eq!(reward.reward_manager.name, RewardManager::Dapo);
}

/// Gives each key a value that is not its default, and checks that it does what its class says.
fn assert_classed<T: Command + PartialEq + std::fmt::Debug>(list: &str) {
    let vocabulary = T::vocabulary();
    let plain = resolve::<T>(&sources("")).unwrap().settings;
    for (key, default) in keys(list) {
        let argument = if default.is_object() { format!("{key}.x=7") } else { format!("{key}=7") };
        let outcome = resolve::<T>(&sources(&argument));
        let name = vocabulary.current_name(key);
        let holder = vocabulary.field_around(&name).filter(|(field, _)| field.is_free_form());
        match (vocabulary.classify(holder.map_or(&name, |(field, _)| &field.key)), outcome) {
            (Class::Works(_), Ok(resolved)) => assert_ne!(resolved.settings, plain, "{key}"),
            // Not every field takes a 7, and some need a second key.
            (Class::Works(_), Err(error)) => {
                assert!(!error.to_string().contains("not a setting"), "{error}")
            }
            (Class::Inert(_), Ok(resolved)) => {
                assert_eq!((&resolved.settings, resolved.inert.len()), (&plain, 1), "{key}");
            }
            (Class::Refused(..), Err(error)) => {
                let problem = &error.problems()[0];
                assert!(
                    problem.subject.starts_with(key) && problem.cause.contains("not supported yet"),
                    "{error}"
                );
            }
            (_, outcome) => panic!("{key} is not classed: {:?}", outcome.err()),
        }
    }
}

#[test]
fn every_training_key_works_or_is_inert_or_is_refused() {
    assert_classed::<Settings>(&format!("{TRAIN}{OLD_TRAIN}"));
}

#[test]
fn every_sft_key_works_or_is_inert_or_is_refused() {
    assert_classed::<SftSettings>(SFT);
}

#[test]
fn no_switch_of_a_missing_feature_is_inert() {
    let vocabulary = Settings::vocabulary();
    let is_switch = |key: &&str| key.ends_with(".enable") || key.ends_with(".enabled");
    let is_inert =
        |key: &&str| matches!(vocabulary.classify(&vocabulary.current_name(key)), Class::Inert(_));
    let only_tunes = [
        "profiler",
        "tiled_mlp",
        "disaggregation",
        "prometheus",
        "transfer_queue",
        "multi_turn.enable",
    ];
    for key in keys(TRAIN).map(|(key, _)| key).filter(is_switch).filter(is_inert) {
        assert!(only_tunes.iter().any(|name| key.contains(name)), "{key}");
    }
}

fn command(name: &str, recipe: Option<&str>, changes: &str) -> Sources {
    let path = format!("{}/../../tests/commands/{name}.args", env!("CARGO_MANIFEST_DIR"));
    let line = format!("{} {changes}", std::fs::read_to_string(path).unwrap());
    Sources { recipe: recipe.map(str::to_owned), ..sources(&line) }
}

#[test]
fn users_commands_resolve_at_any_batch_size() {
    for sizes in ["", "data.train_batch_size=2 actor_rollout_ref.actor.ppo_mini_batch_size=1"] {
        let run = |name, recipe, changes: &str| -> Settings {
            resolved(&command(name, recipe, &format!("{changes} {sizes}"))).settings
        };
        for recipe in [Some("dapo"), None] {
            let Settings { reward, algorithm, .. } =
                run("dapo_async", recipe, "trainer.device=cpu");
            let buffer = reward.reward_kwargs.overlong_buffer_cfg;
            assert_eq!(
                (buffer.enable, buffer.len, reward.reward_kwargs.max_resp_len),
                (true, 512, 2048)
            );
            assert_eq!(algorithm.filter_groups.max_num_gen_batches, Some(10));
        }
        let Settings { actor, rollout, reward, trainer, .. } = run("spin", Some("spin"), "");
        assert_eq!((actor.policy_loss.loss_mode.as_str(), rollout.n), ("dpo", 2));
        assert_eq!(
            (rollout.tensor_model_parallel_size, trainer.ref_update_freq),
            (Some(4), Some(1))
        );
        assert_eq!(reward.custom_reward_function.path, Some("@REWARD@".into()));

        let sql = run("sql_r1", Some("sql-r1"), "");
        assert_eq!(
            (sql.actor.entropy_coeff, sql.reward.score_prompt, sql.rollout.n),
            (0.001, true, 4)
        );
        assert_eq!(run("simple_rl", Some("simple-rl"), "").trainer.max_actor_ckpt_to_keep, None);
        let Settings { data, .. } = run("multi_turn", None, "");
        assert_eq!((data.max_prompt_length, data.max_response_length), (2048, 1024));
    }
    assert_problem(&command("dapo_async", Some("dapo"), ""), &["trainer.device", "`npu`"]);
}

#[test]
fn an_engines_key_that_changes_what_is_learned_is_refused() {
    for key in [
        "use_dist_checkpointing=True",
        "real_nvfp4.enable=true",
        "override_transformer_config.moe_z_loss_coeff=0.01",
        "override_transformer_config.attention_dropout=0.1",
        "override_transformer_config.moe_expert_capacity_factor=1.2",
        "override_transformer_config.num_layers=2",
        "override_transformer_config={fp8:hybrid}",
        "a_key_of_the_next_release=1",
    ] {
        let name = key.split('=').next().unwrap();
        for section in ["actor_rollout_ref.actor.megatron", "ref.megatron", "critic.fsdp"] {
            assert_problem(&sources(&format!("+{section}.{key}")), &[name, "not supported yet"]);
        }
        assert!(resolve::<SftSettings>(&sources(&format!("engine.{key}"))).is_err(), "{key}");
    }
    for key in [
        "rollout.engine_kwargs.vllm.override_generation_config.min_p=0.1",
        "rollout.engine_kwargs.vllm.hf-overrides.rope_theta=1",
        "rollout.engine_kwargs.sglang.json_model_override_args=x",
        "reward.reward_model.rollout.engine_kwargs.vllm.quantization=fp8",
    ] {
        assert_problem(&sources(key), &["not supported yet"]);
    }
}

#[test]
fn megatrons_keys_for_routers_work() {
    let Settings { model, actor, critic, .. } = settings(
        "actor_rollout_ref.actor.megatron.router_replay.mode=R3 \
         +actor.megatron.override_transformer_config.recompute_method=block \
         +actor.megatron.override_transformer_config={moe_aux_loss_coeff:0.5,moe_router_load_balancing_type:aux_loss} \
         ref.megatron.override_transformer_config=${actor.megatron.override_transformer_config} \
         +critic.megatron.override_transformer_config.moe_aux_loss_coeff=0.5 \
         +critic.megatron.override_mcore_model_config.moe_config.freeze_moe_router=true",
    );
    assert_eq!(actor.router_replay.mode.name(), "R3");
    assert_eq!((model.balance_coefficient(), model.freeze_moe_router), (0.5, false));
    assert_eq!((critic.model.balance_coefficient(), critic.model.freeze_moe_router), (0.0, true));
    assert_problem(&sources("critic.megatron.router_replay.mode=R2"), &["not supported yet"]);
}

#[test]
fn megatrons_schedule_length_is_accepted_only_where_nothing_reads_it() {
    let (length, ratio) = ("actor.optim.lr_decay_steps=9", "actor.optim.lr_warmup_steps_ratio=0.1");
    let line = format!("{length} {ratio} actor.optim.lr_warmup_steps=3");
    assert_eq!(resolved::<Settings>(&sources(&line)).inert, ["actor.optim.lr_decay_steps"]);
    for reader in [ratio, "actor.optim.lr_scheduler_type=cosine"] {
        assert_problem(&sources(&format!("{length} {reader}")), &["lr_decay_steps", "as the run"]);
    }
    let line = "optim.lr_decay_steps=9 optim.lr_scheduler_type=cosine";
    assert!(resolve::<SftSettings>(&sources(line)).is_err());
}

#[test]
fn megatrons_overrides_of_the_model_are_those_of_override_config() {
    let field = "max_position_embeddings=9";
    assert_eq!(
        settings(&format!("+model.override_config.model_config.{field}")),
        settings(&format!("+model.override_config.{field}"))
    );
}

#[test]
fn a_layouts_sizes_are_read_under_each_engines_names() {
    let Settings { actor, r#ref, critic, .. } = settings(
        "actor.fsdp_config={ulysses_sequence_parallel_size:1,fsdp_size:-1} \
         actor.megatron={context_parallel_size:2,expert_model_parallel_size:4,pipeline_model_parallel_size:3} \
         ref.megatron.tensor_model_parallel_size=5 critic.model.fsdp_config.fsdp_size=6",
    );
    let sizes = [
        actor.ulysses_sequence_parallel_size,
        actor.expert_model_parallel_size,
        actor.pipeline_model_parallel_size,
        r#ref.tensor_model_parallel_size,
        critic.fsdp.fsdp_size,
    ];
    assert_eq!((sizes, actor.fsdp_config.fsdp_size), ([2, 4, 3, 5, 6].map(Some), None));

    // A file's other names for the size do not hide it, and the command line overrides them all.
    let file = TRAIN.replace(
        "actor.fsdp_config.ulysses_sequence_parallel_size=1",
        "actor.fsdp_config.ulysses_sequence_parallel_size=4",
    );
    let size = |line| whole_config::<Settings>(&file, line).actor.ulysses_sequence_parallel_size;
    assert_eq!((size(""), size("actor.megatron.context_parallel_size=2")), (Some(4), Some(2)));

    let line = "ulysses_sequence_parallel_size=2 engine.ep_size=4";
    let SftSettings { engine, .. } = resolved(&sources(line)).settings;
    let sizes = (engine.ulysses_sequence_parallel_size, engine.expert_model_parallel_size);
    assert_eq!(sizes, (Some(2), Some(4)));
}

#[test]
fn an_engines_key_that_only_tunes_is_accepted() {
    for key in [
        "virtual_pipeline_model_parallel_size=2",
        "grad_offload=true",
        "router_replay.mode=disabled",
        "use_dist_checkpointing=False",
        "dist_checkpointing_path=a",
        "wrap_policy.min_num_params=1",
        "override_transformer_config.recompute_modules=[moe]",
        "override_transformer_config.moe_permute_fusion=True",
        "override_transformer_config.attention_dropout=0.0",
    ] {
        assert_eq!(settings(&format!("actor.megatron.{key}")), settings(""), "{key}");
        resolved::<SftSettings>(&sources(&format!("engine.{key}")));
    }
    settings("rollout.engine_kwargs.vllm={max-model-len:9,compilation_config:{level:3}}");
    assert_problem(&sources("critic.fsdp.optimzer_offload=true"), &["did you mean"]);

    // verl's files give the reference the actor's whole section.
    let copy =
        "ref.megatron.override_transformer_config=${actor.megatron.override_transformer_config}";
    settings(&format!("{copy} actor.megatron.override_transformer_config.recompute_method=block"));
    let line = "ref.megatron.override_transformer_config=${mine} mine.hidden_dropout=0.1";
    assert_problem(&sources(line), &["override_transformer_config", "not supported yet"]);
}

#[test]
fn the_older_sft_trainers_switch_chooses_conversations() {
    let prompt_key = |switch: &str| {
        let line = format!("data.prompt_key=q data.response_key=a data.multiturn.enable={switch}");
        resolved::<SftSettings>(&sources(&line)).settings.data.prompt_key
    };
    assert_eq!((prompt_key("True"), prompt_key("False")), (None, Some("q".into())));
}

#[test]
fn the_older_sft_trainers_scripts_get_its_defaults() {
    let optim = |line: &str| {
        let SftSettings { optim, .. } = resolved(&sources(line)).settings;
        (optim.lr, optim.betas, optim.lr_scheduler_type.name(), optim.lr_warmup_steps_ratio)
    };
    assert_eq!(optim(""), (1e-3, [0.9, 0.999], "constant", 0.0));
    assert_eq!(optim("model.partial_pretrain=a"), (1e-5, [0.9, 0.95], "cosine", 0.1));
    assert_eq!(
        optim("optim.lr=1e-3 optim.warmup_steps_ratio=0 model.partial_pretrain=a"),
        (1e-3, [0.9, 0.95], "cosine", 0.0)
    );
    let named = sources("model.partial_pretrain=a trainer.experiment_name=${optim.betas[1]}");
    assert_eq!(resolved::<SftSettings>(&named).settings.trainer.experiment_name, "0.95");
}
