//! fio's options as command-line flags. Their order is kept, because `--name` starts a job.

use std::ffi::{OsStr, OsString};

use clap::{Arg, ArgAction, ArgMatches, Command, Error};
use wirefs_bench::fio::{IGNORED_OPTIONS, OPTIONS};

/// Stands for a flag given without a value. No real argument can hold it.
const BARE: &str = "\0";

/// `section`, and those that are taken here to be refused in plain words, not as misspellings.
const OTHERS: &[&str] = &["section", "read_iolog", "zonemode"];

/// fio also takes its long options with one dash.
pub fn with_two_dashes(
    arguments: impl Iterator<Item = OsString>,
) -> impl Iterator<Item = OsString> {
    let mut is_bench = None;
    arguments.enumerate().map(move |(index, argument)| {
        let text = argument.to_string_lossy();
        let Some(option) = text.strip_prefix('-') else {
            is_bench = is_bench.or((index > 0).then_some(text == "bench"));
            return argument;
        };
        let name = option.split('=').next().unwrap_or(option);
        let mut known = OPTIONS.iter().flat_map(|it| it.names).copied().chain(unhonoured());
        if is_bench != Some(true) || !(name.starts_with("output") || known.any(|it| it == name)) {
            return argument;
        }
        [OsStr::new("-"), &argument].into_iter().collect()
    })
}

fn unhonoured() -> impl Iterator<Item = &'static str> {
    IGNORED_OPTIONS.iter().chain(OTHERS).copied()
}

pub struct FioOptions(pub Vec<(String, Option<String>)>);

fn flag(name: &'static str) -> Arg {
    Arg::new(name).long(name).action(ArgAction::Append).help_heading("fio's options")
}

fn with_optional_value(flag: Arg) -> Arg {
    flag.num_args(0..=1).default_missing_value(BARE)
}

impl clap::Args for FioOptions {
    fn augment_args(command: Command) -> Command {
        let honoured = OPTIONS.iter().map(|option| {
            let flag = flag(option.names[0]).aliases(&option.names[1..]).help(option.help);
            match option.value_name {
                "" => with_optional_value(flag).value_name("0|1").require_equals(true),
                "0|1" => with_optional_value(flag).value_name("0|1"),
                value_name => flag.value_name(value_name),
            }
        });
        let ignored = |name| match name {
            "section" => {
                flag(name).value_name("NAME").help("Run only this section of the job file")
            }
            _ => with_optional_value(flag(name)).require_equals(true).hide(true),
        };
        command.args(honoured).args(unhonoured().map(ignored))
    }

    fn augment_args_for_update(command: Command) -> Command {
        Self::augment_args(command)
    }
}

impl clap::FromArgMatches for FioOptions {
    fn from_arg_matches(matches: &ArgMatches) -> Result<Self, Error> {
        let mut given = Vec::new();
        for name in OPTIONS.iter().map(|option| option.names[0]).chain(unhonoured()) {
            let positions = matches.indices_of(name).into_iter().flatten();
            for (position, value) in
                positions.zip(matches.get_many::<String>(name).into_iter().flatten())
            {
                given.push((position, (name.to_owned(), (value != BARE).then(|| value.clone()))));
            }
        }
        given.sort();
        Ok(Self(given.into_iter().map(|(_, option)| option).collect()))
    }

    fn update_from_arg_matches(&mut self, matches: &ArgMatches) -> Result<(), Error> {
        Self::from_arg_matches(matches).map(|options| *self = options)
    }
}
