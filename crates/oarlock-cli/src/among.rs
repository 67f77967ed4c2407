//! People put a command's options last, too, among the inputs of what it runs.

use std::ffi::OsString;

use clap::{ArgMatches, Command};

/// The id of the argument that takes the file, the name and the inputs.
const WORDS: &str = "words";

/// What stood after FILE.
#[derive(Default)]
pub(crate) struct Late {
    /// The command's own, by the name of an input that would have the same flag.
    pub(crate) options: Vec<String>,
    pub(crate) wants_help: bool,
}

pub(crate) fn parse(cli: Command, line: &[OsString]) -> clap::error::Result<(ArgMatches, Late)> {
    let command = line.get(1).and_then(|name| cli.find_subcommand(name));
    let Some(command) = command.filter(|command| command.get_arguments().any(|arg| arg.get_id() == WORDS))
    else {
        return Ok((cli.try_get_matches_from(line)?, Late::default()));
    };
    let (mut options, mut words, mut late) = (line[..2].to_vec(), Vec::new(), Vec::new());
    let mut rest = line[2..].iter().cloned();
    while let Some(mut word) = rest.next() {
        if word == "--" {
            words.extend([word].into_iter().chain(rest.by_ref()));
            break;
        }
        let text = word.to_string_lossy();
        let (flag, has_value) = text.split_once('=').map_or((&*text, false), |(flag, _)| (flag, true));
        let name = flag.strip_prefix("--").unwrap_or_default().to_owned();
        let own = command.get_arguments().find(|arg| arg.get_long() == Some(&name));
        // An input may be named `config`, which only Python can see.
        let own = own.filter(|_| words.is_empty() || name != "config");
        let Some(own) = own.filter(|own| own.get_action().takes_values() || !has_value) else {
            words.push(word);
            continue;
        };
        if own.get_action().takes_values() && !has_value {
            word.push("=");
            word.push(rest.next().unwrap_or_default());
        }
        options.push(word);
        late.extend((!words.is_empty()).then(|| name.trim_start_matches("no-").replace('-', "_")));
    }
    // After an input's flag, `-h` is its value.
    let mut flags = words.iter().skip(1).filter(|word| word.as_encoded_bytes().starts_with(b"-")).peekable();
    let wants_help = flags.next_if(|flag| *flag == "-h").is_some() || flags.any(|flag| flag == "--help");
    let name = command.get_name().to_owned();
    let cli = cli.mut_subcommand(name, |command| {
        command.args_override_self(true).mut_args(|arg| if wants_help { arg.required(false) } else { arg })
    });
    Ok((cli.try_get_matches_from([options, words].concat())?, Late { options: late, wants_help }))
}
