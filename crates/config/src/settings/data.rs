use std::path::PathBuf;

use serde_json::{Map, Value};

settings! {
    pub struct DataSettings {
        /// The training prompts: Parquet, JSON, JSON Lines or CSV files, joined in this order.
        train_files: Vec<PathBuf>,
        /// The validation prompts. With none, there is no validation.
        val_files: Vec<PathBuf>,
        /// The column that holds the prompt's messages.
        prompt_key: String = "prompt".into(),
        /// The column that holds the ground truth. Unset, it is `reward_model.ground_truth`, else `ground_truth`, else `answer`.
        answer_key: Option<String>,
        /// The column that chooses the scorer and names the validation metrics.
        reward_fn_key: String = "data_source".into(),
        /// The data source of the rows that name none, such as `openai/gsm8k` for its scorer.
        default_data_source: String = "unknown".into(),
        /// `chat` applies the chat template. `raw` takes the content of the row's only message verbatim.
        prompt_format: PromptFormat,
        /// Prompts in one step. In fully async training, 0 leaves it to `async_training.require_batches`.
        train_batch_size: usize = 1024,
        /// Prompts in one round of dynamic sampling. Unset, or where tokens may be stale, it is
        /// `data.train_batch_size`.
        gen_batch_size: Option<usize> => Positive,
        /// The most tokens in a prompt, with its template.
        max_prompt_length: usize = 512 => Positive,
        /// The most tokens in a response.
        max_response_length: usize = 512 => Positive,
        /// VAGEN Classic's limit on an episode. It replaces `data.max_response_length`, whose value
        /// then limits each turn.
        max_trajectory_length: Option<usize> => Positive,
        /// Drop the rows whose prompt is too long, before training.
        filter_overlong_prompts: bool,
        /// Which part of a prompt that is too long is cut off.
        truncation: Truncation,
        /// Shuffle the prompts anew for each epoch.
        shuffle: bool = true,
        /// Seeds the order of the prompts and the choice of a subset. Unset, a fixed seed is used.
        seed: Option<u64>,
        /// Seeds the environments' seeds, for [a YAML list of environments](vagen.md#rows-and-seeds).
        base_seed: u64,
        /// Train on at most this many rows.
        train_max_samples: Option<usize>,
        /// Validate on at most this many rows.
        val_max_samples: Option<usize>,
        /// Extra variables for the chat template, such as `enable_thinking`, over those that the model
        /// was trained with. `continue_final_message: true` continues a last message of the assistant's.
        apply_chat_template_kwargs: Map<String, Value>,
        /// The column, if present, that lists the images which the `<image>` markers stand for.
        image_key: String = "images".into(),
        /// The column, if present, that lists the videos which the `<video>` markers stand for.
        video_key: String = "videos".into(),
        /// The column that would list audio. A row with any is refused.
        audio_key: String = "audios".into(),
        /// Options of the model's processor, such as `max_pixels` or `do_image_splitting`, over those
        /// that the model was trained with.
        mm_processor_kwargs: Map<String, Value>,
        custom_cls: CustomClass,
    }

    pub struct CustomClass {
        /// A Python file with a dataset class that supplies the rows.
        path: Option<PathBuf>,
        /// The name of the dataset class.
        name: Option<String>,
    }
}

choices! {
    pub enum PromptFormat {
        Chat = "chat",
        Raw = "raw",
    }

    /// The part of an overlong sequence that is cut off.
    pub enum Truncation {
        Error = "error",
        Left = "left",
        Right = "right",
        Middle = "middle",
    }
}
