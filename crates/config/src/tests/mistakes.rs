use ferl_base::Problems;

use super::*;
use crate::resolve_partly;

#[test]
fn an_unknown_key_suggests_the_nearest() {
    for (argument, meant) in [
        ("data.train_batchsize=1", "data.train_batch_size"),
        ("+trainer.total_epoch=1", "trainer.total_epochs"),
        ("~trainer.save_frq", "trainer.save_freq"),
        ("actor_rollout_ref.actor.lr=1", "actor_rollout_ref.actor.optim.lr"),
        ("actor_rolout_ref.rollout.n=1", "actor_rollout_ref.rollout.n"),
        ("actor_rollout_ref.rollout.temprature=1", "actor_rollout_ref.rollout.temperature"),
        ("train_files=a", "data.train_files"),
        ("rollout.n.x=1", "rollout.n"),
        ("actor.fsdp_confg.param_offload=true", "actor.fsdp_config.param_offload"),
        ("+model.overide_config.rope_theta=1", "model.override_config.rope_theta"),
        ("custom_reward_function.pth=a", "reward.custom_reward_function.path"),
        (
            "reward_model.overlong_buffer.enabel=true",
            "reward.reward_kwargs.overlong_buffer_cfg.enable",
        ),
        (
            "+reward.reward_kwargs.overlong_buffer.len=1",
            "reward.reward_kwargs.overlong_buffer_cfg.len",
        ),
    ] {
        assert_problem(
            &sources(argument),
            &["is not a setting", &format!("did you mean `{meant}`")],
        );
    }
}

#[test]
fn each_mistake_gets_one_problem_with_its_remedy() {
    for (line, parts) in [
        ("rollout.n=0", ["rollout.n: cannot be `0`", "a whole number above 0"]),
        ("rollout.n=2.5", ["`2.5`", "a whole number"]),
        ("rollout.top_p=0", ["rollout.top_p", "above 0 and at most 1"]),
        ("actor.optim.lr=nan", ["`nan`", "a number"]),
        ("actor.optim.betas=[0.9,1]", ["actor.optim.betas", "below 1"]),
        ("actor.clip_ratio=-1", ["actor.clip_ratio:", "0 or more"]),
        ("actor.kl_loss_type=full", ["`full`", "`low_var_kl`"]),
        ("trainer.total_training_steps=0", ["total_training_steps", "above 0"]),
        ("trainer.device=npu", ["trainer.device: `npu` is not supported", "`cuda:N`"]),
        ("rollout.dtype=float16", ["`float16`", "`bfloat16`"]),
        ("trainer.remove_previous_ckpt=maybe", ["is a switch", "`true`"]),
        (
            "data.train_batch_size=x actor.ppo_mini_batch_size=2048",
            ["data.train_batch_size", "`x`"],
        ),
        ("actor.optim=3", ["is a section", "actor.optim.KEY"]),
        ("trainer.logger=[a", ["trainer.logger", "`]` is missing"]),
        ("rollout.n", ["`rollout.n`", "key=value"]),
        ("~model.path", ["model.path: is not set", "add model.path="]),
        ("model.path=???", ["must be given", "model.path=VALUE"]),
        ("rollout.n=${rollout.n}", ["rollout.n", "refers back to itself"]),
        ("rollout.n=${data.sead}", ["`data.sead`", "did you mean `data.seed`"]),
        ("rollout.n=${eval:1+1}", ["`eval` is not supported", "oc.env"]),
        ("rollout.n=${oc.env:FERL_UNSET}", ["FERL_UNSET", "give a default"]),
        ("rollout.n=${a", ["never closed", "close it"]),
        ("data.custom_cls.path=a.py", ["data.custom_cls.name", "=CLASS"]),
        ("reward_model.enable=true", ["reward.reward_model.model_path", "is not set"]),
        ("actor.policy_loss.clip_cov_lb=6", ["clip_cov_lb", "raise `clip_cov_ub`"]),
        ("trainer.resume_mode=resume_path", ["resume_from_path", "global_step_N"]),
        (
            "trainer.resume_mode=resume_path trainer.resume_from_path=run",
            ["run does not end in", "own folder"],
        ),
        (
            "actor_rollout_ref.rollout.multi_turn.num_repeat_rollouts=2",
            ["actor_rollout_ref.rollout.multi_turn.num_repeat_rollouts: ", "not supported yet"],
        ),
        ("rollout.agent.function=a.py:f rollout.agent.environment=a.py:E", ["both", "remove one"]),
        (
            "algorithm.rollout_correction.use_policy_gradient=true",
            ["not supported yet", "`loss_type=reinforce`"],
        ),
        ("actor.tis_imp_ratio_cap=2", ["not supported yet", "rollout_is=token"]),
        ("actor.use_token_level_loss=False", ["not supported yet", "`actor.loss_agg_mode`"]),
        (
            "+actor.optim.override_optimizer_config.eps=1e-15",
            ["override_optimizer_config.eps", "plain AdamW"],
        ),
        (
            "algorithm.filter_groups={enable:true,max_num_gen_batches:10} data.gen_batch_size=1",
            ["max_num_gen_batches", "never fill a batch of 1024"],
        ),
        (
            "algorithm.filter_groups={enable:true,metric:acc} reward_model={enable:true,model.path:r}",
            ["no `acc`", "set it to `reward`"],
        ),
        ("model.lora.rank=8", ["not supported yet", "`lora_rank`"]),
        ("+actor_rollout_ref.ref.model.path=other", ["not supported yet", "set it to `null`"]),
        ("reward_model.sandbox_fusion.url=x", ["reward_model.sandbox_fusion.url", "sandboxes"]),
        ("actor.checkpoint.load_contents=[model]", ["not supported yet", "`huggingface` folder"]),
    ] {
        assert_problem(&sources(line), &parts);
    }
    assert_problem(&with_recipe("dpo", ""), &["--recipe dpo", "`spin`"]);
}

#[test]
fn problems_come_together_beside_the_usable_settings() {
    let mut problems = Problems::default();
    let sources = sources("rollout.m=1 rollout.n=-3 distillation.enabled=true data.train_files=a");
    let settings: Settings = resolve_partly(&sources, &mut problems).settings;
    assert_eq!((problems.len(), settings.rollout.n, settings.data.train_files.len()), (3, 1, 1));
}
