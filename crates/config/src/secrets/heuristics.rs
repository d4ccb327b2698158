//! What marks a name or a text as a secret.

use std::ops::Range;
use std::path::Path;

/// A match of a secret of at least this many bytes is no coincidence, wherever it is found.
pub const LONG: usize = 8;

/// The length in bytes of the shortest API keys that services issue.
const ISSUED: usize = 16;

const CREDENTIALS: &str = "auth authorization bearer cookie cookies credential credentials creds \
                           passcode passphrase passwd pwd token";
/// Endings that mark a credential in a name without separators, such as `dbpassword`.
const ENDINGS: &str = "accesskey accesstoken apikey apitoken authtoken password passwords secret \
                       secretkey secrets";
/// The words before `key` that make it a credential. `answer_key` names a column.
const KINDS_OF_KEY: &str = "access account api app auth client encryption license master private \
                            secret service signing ssh subscription";
/// The words after `key` that make it the place where a key is.
const PLACES_OF_A_KEY: &str = "env file header id name path var variable";
/// The words before `token` that make it a tokenizer's.
const KINDS_OF_TOKEN: &str = "answer audio begin bos cls end eos eot first image last mask max min \
                              negative next no num pad per positive sep special start stop think \
                              unk video yes";
/// What clients are given in place of a key, for a server that asks for none.
const PLACEHOLDERS: &str = "dummy empty none null unused";
/// Variables that describe the user's session. Their values turn up in paths and names by chance.
const SESSION: &str =
    "COLORTERM CONDA_DEFAULT_ENV HOST HOSTNAME LANG LANGUAGE LC_ALL LC_CTYPE LOGNAME TERM TZ USER";

fn lists(list: &str, word: &str) -> bool {
    list.split_whitespace().any(|listed| listed == word)
}

/// The words of `api_key`, `X-Api-Key` or `apiKey2`, in lower case.
fn words(name: &str) -> Vec<String> {
    let (mut spaced, mut previous) = (String::new(), ' ');
    for next in name.chars() {
        if next.is_uppercase() && previous.is_lowercase() {
            spaced.push(' ');
        }
        spaced.push(if next.is_alphabetic() { next.to_ascii_lowercase() } else { ' ' });
        previous = next;
    }
    spaced.split_whitespace().map(str::to_owned).collect()
}

/// Whether a key or a variable of this name plainly holds a credential.
pub fn names_credential(name: &str) -> bool {
    let words = words(name);
    // As in `api_key_judge`, but not in `api_key_file`.
    let is_qualified = words.windows(3).any(|three| {
        lists(KINDS_OF_KEY, &three[0]) && three[1] == "key" && !lists(PLACES_OF_A_KEY, &three[2])
    });
    match &words[..] {
        _ if is_qualified => true,
        [.., kind, last] if last == "token" => !lists(KINDS_OF_TOKEN, kind),
        [.., kind, last] if last == "key" || last == "keys" => lists(KINDS_OF_KEY, kind),
        [.., last] => {
            lists(CREDENTIALS, last) || ENDINGS.split_whitespace().any(|end| last.ends_with(end))
        }
        [] => false,
    }
}

/// Whether a key such as `target_token` holds a word of the model's vocabulary.
pub fn is_vocabulary_token(name: &str, text: &str) -> bool {
    let is_qualified = |kind: &str| !lists(KINDS_OF_KEY, kind) && !lists("bearer hf hub", kind);
    matches!(&words(name)[..], [.., kind, last] if last == "token" && is_qualified(kind))
        && text.chars().count() < ISSUED
        && text.chars().all(|c| c.is_alphabetic() || c == ' ')
}

/// Whether `text` reads as the name of an option, such as `disabled` or `strict_v2`. That a
/// variable has the same value is then a coincidence, or a sweep's loop.
pub fn is_option_name(text: &str) -> bool {
    let is_part = |part: &str| {
        let letters = part.trim_end_matches(|c: char| c.is_ascii_digit());
        part.len() <= 10
            && part.len() - letters.len() <= 2
            && letters.bytes().all(|c| c.is_ascii_lowercase())
    };
    text.len() < ISSUED && text.split(['_', '-', '.']).all(is_part)
}

/// The credentials inside longer text: keys of a well-known form, and what follows `Bearer`,
/// `--api-key`, `password=` or `"token":`.
pub fn inline_credentials(text: &str) -> Vec<Range<usize>> {
    let is_separator = |c: char| c.is_whitespace() || "\"'`=:,;&()[]{}".contains(c);
    let (mut found, mut name) = (Vec::new(), 0..0);
    for word in text.split(is_separator).filter(|word| !word.is_empty()) {
        let start = word.as_ptr().addr() - text.as_ptr().addr();
        let (before, between) = (&text[name.clone()], &text[name.end..start]);
        let is_introduced =
            between.contains(['=', ':']) || before.starts_with("--") || before == "Bearer";
        let has = |kind: fn(char) -> bool| word.contains(kind);
        let is_named = word.len() >= LONG
            && has(char::is_numeric)
            && has(char::is_alphabetic)
            && is_introduced
            && !between.contains('\n')
            && names_credential(before);
        // A file's name may begin with `hf_` too, and is made of short words.
        let is_random =
            word.split(|c: char| !c.is_ascii_alphanumeric()).any(|run| run.len() >= ISSUED);
        name = start..start + word.len();
        if is_named || (is_random && is_issued_key("", word)) {
            found.push(name.clone());
        }
    }
    found
}

/// Whether `text` has the form of a key that a service issued, under a name such as `openai_key`
/// or with a well-known prefix.
pub fn is_issued_key(name: &str, text: &str) -> bool {
    let key = text.strip_prefix("Bearer ").unwrap_or(text);
    let is_marked = key.len() < text.len()
        || ["sk-", "hf_", "ghp_", "github_pat_"].iter().any(|prefix| key.starts_with(prefix))
        || words(name).last().is_some_and(|last| last == "key");
    is_marked
        && key.len() >= ISSUED
        && !key.contains(char::is_whitespace)
        && key.contains(|c: char| c.is_ascii_digit() || c.is_ascii_uppercase())
}

/// Whether `text` stands for no credential, although its key names one.
pub fn is_placeholder(text: &str) -> bool {
    let is_special_token = text.starts_with('<') && text.ends_with('>');
    text.is_empty() || is_special_token || lists(PLACEHOLDERS, &text.to_lowercase())
}

/// Whether `text`, held under `name`, is unusual enough to be recognised in other text. `1`, `0.5`,
/// `true`, a short word and the path of a file that exists are not.
pub fn is_distinctive(name: &str, text: &str) -> bool {
    let is_digits = text.bytes().all(|byte| byte.is_ascii_digit());
    let is_word = text.chars().all(char::is_alphabetic);
    let shortest = match () {
        _ if names_credential(name) => 4,
        _ if is_digits || is_word || text.contains(' ') => LONG,
        _ => 5,
    };
    text.len() >= shortest
        && (is_digits || text.parse::<f64>().is_err())
        && !["true", "false"].contains(&text.to_lowercase().as_str())
        && !is_placeholder(text)
        && !lists(SESSION, name)
        && !(text.starts_with('/') && Path::new(text).exists())
}

/// The passwords of the URLs in `text`, and the credentials in their queries.
pub fn url_credentials(text: &str) -> Vec<Range<usize>> {
    let mut found = Vec::new();
    for (at, mark) in text.match_indices("://") {
        let start = at + mark.len();
        let url = text[start..].split(|c: char| c.is_whitespace() || "`\"".contains(c)).next();
        let url = url.unwrap_or_default();
        let authority = url.split('/').next().unwrap_or_default();
        if let Some((user, _)) = authority.rsplit_once('@') {
            match user.split_once(':') {
                Some((name, _)) => found.push(start + name.len() + 1..start + user.len()),
                // Git hosts take a token in place of the user's name.
                None if user.len() >= ISSUED => found.push(start..start + user.len()),
                None => {}
            }
        }
        let mut end = start;
        for (index, part) in url.split(['?', '&']).enumerate() {
            end += part.len();
            if let Some((name, value)) = part.split_once('=').filter(|_| index > 0)
                && (names_credential(name)
                    || words(name).last().is_some_and(|last| lists("key sig signature", last)))
            {
                found.push(end - value.len()..end);
            }
            end += 1;
        }
    }
    found.retain(|range| !range.is_empty());
    found
}
