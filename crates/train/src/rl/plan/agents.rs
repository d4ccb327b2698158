//! Loads a run's tools and agents, and checks that its rows and its chat template can use them.

use std::collections::BTreeMap;
use std::sync::Arc;

use ferl_base::{Error, Result, count};
use ferl_config::{GYM_AGENT, PromptFormat, Settings};
use ferl_data::{PromptSet, Reads, Routing, SINGLE_TURN, TOOL_AGENT, Tokenizer, tool_name};
use ferl_plugins::Launcher;
use ferl_rollout::formats::{ChosenFormat, Format, shows_results};
use ferl_rollout::{AgentHosts, AgentKind, AgentSetup, Agents, Gateway, HostLimits, VisionSetup};
use ferl_serve::{AgentGateway, ServedModel};
use ferl_worker::machine;
use serde_json::json;

use crate::plan::Models;
use crate::{Reporter, Summary};

const FORMAT_KEY: &str = "rollout.multi_turn.format";

pub(super) fn format(settings: &Settings, tokenizer: &Tokenizer) -> Result<ChosenFormat> {
    ChosenFormat::new(settings.rollout.multi_turn.format.as_deref(), FORMAT_KEY, tokenizer)
}

/// Starts the agents' processes. Returns `None` and the default routing if there is nothing to load.
pub(super) fn load(
    settings: &Settings,
    models: &Models,
    tokenizer: &Arc<Tokenizer>,
    format: &'static Format,
    launcher: &Launcher,
) -> Result<(Option<Agents>, Routing)> {
    let (agent, multi_turn) = (&settings.rollout.agent, &settings.rollout.multi_turn);
    let mut setup = host_setup(settings, models, tokenizer);
    // Custom loops pass it to `ToolParser.get_tool_parser`.
    setup.settings["rollout"]["multi_turn"]["format"] = format.name.into();
    let default_agent = agent.default_agent_loop.clone();
    let limit_images = settings.rollout.limit_images;
    let mut routing = Routing { default_agent, limit_images, ..Routing::default() };
    // An agent function calls a port on the driver's loopback address.
    let may_call_back = agent.function.is_some() || agent.agent_loop_config_path.is_some();
    let files =
        [&setup.tool_config_path, &setup.function_tool_path, &setup.interaction_config_path];
    let has_environment = agent.environment.is_some() || setup.plays_vagen;
    if files.into_iter().all(Option::is_none) && !has_environment && !may_call_back {
        return check_default(&routing).map(|()| (None, routing));
    }

    let limits = HostLimits {
        processes: agent.num_workers.unwrap_or(8).min(machine::cores()),
        call_timeout_s: multi_turn.tool_timeout_s,
        episode_timeout_s: agent.timeout_s,
    };
    let launcher = if may_call_back { launcher.local_only() } else { launcher.clone() };
    let hosts = AgentHosts::start(&launcher, setup, limits)?;
    let catalogue = hosts.catalogue();
    routing.tools = catalogue.tools.clone().into();
    routing.interactions = catalogue.interactions.clone();
    routing.agents.extend(catalogue.agents.iter().map(|(name, kind)| {
        (name.clone(), if matches!(kind, AgentKind::Loop) { Reads::Prompt } else { Reads::Nothing })
    }));
    check_default(&routing)?;
    let has =
        |wanted: fn(&AgentKind) -> bool| catalogue.agents.iter().any(|(_, kind)| wanted(kind));
    let has_plugins = !routing.tools.is_empty() || !routing.interactions.is_empty();
    if has_plugins || has(|kind| !matches!(kind, AgentKind::Loop)) {
        check_template(settings, tokenizer, format, &routing)?;
    }

    let model = served_model(settings, models, tokenizer.clone(), format);
    let vocabulary = model.vocabulary;
    let gateway =
        has(|kind| matches!(kind, AgentKind::Function)).then(|| AgentGateway::start(model));
    let gateway = gateway.transpose()?.map(|gateway| Box::new(gateway) as Box<dyn Gateway>);
    Ok((
        Some(Agents::new(hosts, gateway, settings, tokenizer.clone(), format, vocabulary)),
        routing,
    ))
}

fn host_setup(settings: &Settings, models: &Models, tokenizer: &Tokenizer) -> AgentSetup {
    let (agent, multi_turn) = (&settings.rollout.agent, &settings.rollout.multi_turn);
    AgentSetup {
        tool_config_path: multi_turn.tool_config_path.clone(),
        function_tool_path: multi_turn.function_tool_path.clone(),
        interaction_config_path: multi_turn.interaction_config_path.clone(),
        agent_loop_config_path: agent.agent_loop_config_path.clone(),
        environment: agent.environment.clone(),
        function: agent.function.clone(),
        plays_vagen: settings.plays_vagen(),
        kwargs: agent.kwargs.clone(),
        tokenizer_folder: models.actor_tokenizer_folder().expect("an actor").into(),
        template_arguments: tokenizer.template_arguments().clone(),
        template_date: Some(tokenizer.date()),
        vision: tokenizer.media().is_ok().then(|| vision_setup(settings, models, tokenizer)),
        settings: json!(settings),
    }
}

fn vision_setup(settings: &Settings, models: &Models, tokenizer: &Tokenizer) -> VisionSetup {
    // The files take megabytes, and only custom loops have a processor.
    let has_loops = settings.rollout.agent.agent_loop_config_path.is_some();
    let files = has_loops.then(|| tokenizer.processor_files(&models.actor().folder.config));
    let as_text =
        |(name, bytes): (&str, Vec<u8>)| Some((name.into(), String::from_utf8(bytes).ok()?.into()));
    let processor_files = files.into_iter().flatten().filter_map(as_text).collect();
    VisionSetup { model: settings.model.path.clone(), processor_files }
}

fn served_model(
    settings: &Settings,
    models: &Models,
    tokenizer: Arc<Tokenizer>,
    format: &'static Format,
) -> ServedModel {
    let (name, stop_tokens) = (settings.model.path.clone(), models.eos_ids(&tokenizer));
    let vocabulary = models.actor().folder.spec.vocabulary;
    let context = settings.data.max_prompt_length + settings.data.max_response_length;
    let separates_reasoning = !format.has_think_tags();
    ServedModel { name, tokenizer, stop_tokens, format, separates_reasoning, vocabulary, context }
}

fn check_default(routing: &Routing) -> Result<()> {
    if routing.agents.contains_key(&routing.default_agent) {
        return Ok(());
    }
    let known = Vec::from_iter(routing.agents.keys().map(String::as_str)).join(", ");
    Err(Error::new(
        "rollout.agent.default_agent_loop",
        format!("there is no agent `{}`", routing.default_agent),
        format!("choose one of {known}, or add it to rollout.agent.agent_loop_config_path"),
    ))
}

fn check_template(
    settings: &Settings,
    tokenizer: &Tokenizer,
    format: &Format,
    routing: &Routing,
) -> Result<()> {
    if settings.data.prompt_format == PromptFormat::Raw {
        return Err(Error::new(
            "data.prompt_format",
            "it is `raw`, and only a chat template can join the turns of an episode",
            "set it to `chat`, or join the turns in a custom agent loop",
        ));
    }
    if !routing.tools.is_empty() && !shows_results(format, tokenizer, &routing.tools)? {
        return Err(Error::new(
            "model.path",
            "the chat template leaves out the results of tools",
            "set model.custom_chat_template to one that shows messages of the role `tool`",
        ));
    }
    Ok(())
}

/// Says which agents the rows have, and warns of what none of them will use.
pub(super) fn describe<'a>(
    routing: &Routing,
    sets: impl Iterator<Item = &'a PromptSet>,
    tokenizer: &Tokenizer,
    summary: &mut Summary,
    reporter: &dyn Reporter,
) {
    let mut rows = BTreeMap::new();
    for (agent, count) in sets.flat_map(|set| &set.summary().agents) {
        *rows.entry(agent.as_str()).or_insert(0) += count;
    }
    let tools = Vec::from_iter(routing.tools.iter().filter_map(tool_name));
    if rows.keys().any(|&agent| agent != SINGLE_TURN) {
        let describe = |(&agent, &rows): (&&str, &usize)| match routing.agents[agent] {
            Reads::Nothing => format!("{agent} for {}, with its own rewards", count(rows, "row")),
            _ => format!("{agent} for {}", count(rows, "row")),
        };
        summary.add("agents", Vec::from_iter(rows.iter().map(describe)).join("; "));
    }
    for (topic, names) in
        [("tools", tools.join(", ")), ("interactions", routing.interactions.join(", "))]
    {
        summary.lines.extend((!names.is_empty()).then_some((topic, names)));
    }
    warn_of_unused(routing, &rows, tokenizer, reporter);
}

/// Names the format, if any row's agent may use it.
pub(super) fn describe_format<'a>(
    chosen: &ChosenFormat,
    routing: &Routing,
    sets: impl Iterator<Item = &'a PromptSet>,
    summary: &mut Summary,
    reporter: &dyn Reporter,
) {
    let may_call = |agent: &String| match agent.as_str() {
        SINGLE_TURN => false,
        TOOL_AGENT => !routing.tools.is_empty(),
        _ => true,
    };
    if agents_of(sets).any(may_call) {
        summary.add("tool calls", &chosen.description);
        chosen.warning.iter().for_each(|warning| reporter.warn(warning));
    }
}

/// `rows` has the number of rows of each agent.
fn warn_of_unused(
    routing: &Routing,
    rows: &BTreeMap<&str, usize>,
    tokenizer: &Tokenizer,
    reporter: &dyn Reporter,
) {
    let has_tools = routing.tools.iter().any(|tool| tool_name(tool).is_some());
    let has_plugins = has_tools || !routing.interactions.is_empty();
    let is_own = |agent: &&str| ![SINGLE_TURN, TOOL_AGENT].contains(agent);
    let own = Vec::from_iter(routing.agents.keys().map(String::as_str).filter(is_own));
    if own == [GYM_AGENT] && !rows.is_empty() && !rows.contains_key(GYM_AGENT) {
        reporter.warn("no row that was checked has an `env_name`, so none plays an environment");
    } else if !own.is_empty() && !rows.is_empty() && !rows.keys().any(is_own) {
        reporter.warn(&format!(
            "no row that was checked uses an agent of yours ({}); \
             name one in rollout.agent.default_agent_loop, or in the rows' agent_name",
            own.join(", ")
        ));
    }
    let has_user =
        rows.keys().any(|&agent| agent == TOOL_AGENT || routing.agents[agent] == Reads::Prompt);
    let question = [json!({"role": "user", "content": "?"})];
    let render = |tools| tokenizer.render(&question, tools, true).ok();
    if has_plugins && !has_user && !rows.is_empty() {
        reporter.warn(
            "no row that was checked uses the tools or interactions; \
             set rollout.agent.default_agent_loop=tool_agent, or give rows that agent_name",
        );
    } else if !has_plugins && rows.contains_key(TOOL_AGENT) {
        reporter.warn(
            "tool_agent has no tools and no interaction, so each episode has one turn; \
             set rollout.multi_turn.tool_config_path, function_tool_path or interaction_config_path",
        );
    } else if has_tools && render(&routing.tools) == render(&[]) {
        reporter.warn(
            "the chat template does not show the tools to the model; \
             describe them in the prompts, or set model.custom_chat_template",
        );
    }
}

fn agents_of<'a>(sets: impl Iterator<Item = &'a PromptSet>) -> impl Iterator<Item = &'a String> {
    sets.flat_map(|set| set.summary().agents.keys())
}

/// Whether any row's agent may leave the reward to the reward source.
pub(super) fn needs_reward_source<'a>(
    routing: &Routing,
    sets: impl Iterator<Item = &'a PromptSet>,
) -> bool {
    agents_of(sets).any(|agent| routing.agents[agent] != Reads::Nothing)
}

/// Names the keys that are set, and that none of the rows' agents reads.
pub(super) fn list_unread<'a>(
    settings: &Settings,
    routing: &Routing,
    sets: impl Iterator<Item = &'a PromptSet> + Clone,
    summary: &mut Summary,
) {
    let (reward, turns) = (&settings.reward, &settings.rollout.multi_turn);
    let mut list = |keys: &[(&str, bool)], reason: &str| {
        for (key, _) in keys.iter().filter(|(_, is_set)| *is_set) {
            summary.add("no effect", format!("{key}: {reason}"));
        }
    };
    if !needs_reward_source(routing, sets.clone()) {
        let keys = [
            ("reward.custom_reward_function.path", reward.custom_reward_function.path.is_some()),
            ("reward.reward_model.enable", reward.reward_model.enable),
        ];
        list(&keys, "the agents give the rewards");
    }
    if agents_of(sets).all(|agent| agent == SINGLE_TURN) {
        let keys = [
            ("rollout.multi_turn.max_turn_length", turns.max_turn_length.is_some()),
            ("rollout.multi_turn.max_assistant_turns", turns.max_assistant_turns.is_some()),
            ("rollout.multi_turn.max_user_turns", turns.max_user_turns.is_some()),
            // verl's own default comes with every config that it has written out.
            (FORMAT_KEY, turns.format.as_ref().is_some_and(|name| name != Format::hermes().name)),
        ];
        list(&keys, "every row that was checked has a single turn");
    }
}
