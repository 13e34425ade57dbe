//! Options as `getopt_long` reads them. Each is marked when it is looked at, so that one which no
//! code has honoured can be warned of.

use std::cell::Cell;
use std::ffi::OsString;

use anyhow::{Result, anyhow, bail};
use itertools::Itertools;
use lexopt::Arg;

use super::{CLUSTER, Command, Misuse, Verbatim};
use crate::table::say;

const OF_ALL: &str = "help usage version,V verbose,v";

/// Written as `long`, or `long,x` with a short form. `=` after it takes a value, and `?` may.
#[derive(Clone, Copy, Debug)]
struct Known {
    long: &'static str,
    short: Option<char>,
    suffix: Option<char>,
}

fn known(command: &Command) -> impl Iterator<Item = Known> {
    command.options.iter().chain(&[OF_ALL]).flat_map(|it| it.split_whitespace()).map(|word| {
        let names = word.trim_end_matches(['=', '?']);
        let (long, short) = names.split_once(',').unwrap_or((names, ""));
        Known { long, short: short.chars().next(), suffix: word[names.len()..].chars().next() }
    })
}

pub(super) fn help(command: &Command) -> String {
    let show = |it: Known| {
        format!("{}--{}", it.short.map(|it| format!("-{it}, ")).unwrap_or_default(), it.long)
    };
    let rows =
        known(command).sorted_by_key(|it| it.long).map(|it| format!("{:26}", show(it))).chunks(3);
    format!(
        "This {} is Apportion's. It knows these of Slurm's options, and says so if it cannot honour one:\n{}\n\nExample: {0} {}",
        command.name,
        rows.into_iter().map(|mut it| format!("  {}", it.join("").trim_end())).join("\n"),
        command.example
    )
}

#[derive(Clone, Debug)]
struct Given {
    name: &'static str,
    value: String,
    /// Unless it is from the command line.
    place: Option<String>,
    is_honoured: Cell<bool>,
}

/// Of two with one name, the later holds.
#[derive(Clone, Debug, Default)]
pub(super) struct Options {
    pub(super) command: &'static str,
    given: Vec<Given>,
    pub(super) operands: Vec<OsString>,
}

impl Options {
    pub(super) fn parse(
        command: &Command,
        arguments: Vec<OsString>,
        place: Option<String>,
    ) -> Result<Self> {
        let (name, mut parser) = (command.name, lexopt::Parser::from_args(arguments));
        parser.set_short_equals(false);
        let mut options = Self { command: name, ..Self::default() };
        let misuse = |cause: String| {
            let place = place.as_ref().map(|it| format!("{it}: ")).unwrap_or_default();
            anyhow!(Verbatim(
                command.usage_status,
                format!("{name}: {place}{cause}\nTry \"{name} --help\" for more information")
            ))
        };
        while let Some(argument) = parser.next().map_err(|it| misuse(it.to_string()))? {
            let option = match argument {
                Arg::Short(letter) => known(command)
                    .find(|it| it.short == Some(letter))
                    .ok_or_else(|| format!("invalid option -- '{letter}'")),
                Arg::Long(word) => find_long(command, word),
                Arg::Value(operand) => {
                    options.operands.push(operand);
                    if command.runs_program {
                        options.operands.extend(parser.raw_args()?);
                    }
                    continue;
                }
            };
            let Known { long, suffix, .. } = option.map_err(misuse)?;
            let value = match suffix {
                Some('=') => parser
                    .value()
                    .map_err(|_| misuse(format!("option '--{long}' requires an argument")))?,
                Some(_) => parser.optional_value().unwrap_or_default(),
                None => OsString::new(),
            };
            let value = value
                .into_string()
                .map_err(|_| misuse(format!("the value of '--{long}' is not UTF-8")))?;
            options.add(long, value, place.clone());
        }
        Ok(options)
    }

    pub(super) fn add(&mut self, name: &'static str, value: String, place: Option<String>) {
        self.given.push(Given { name, value, place, is_honoured: Cell::new(false) });
    }

    /// These give way to all that it has.
    pub(super) fn put_beneath(&mut self, weaker: Self) {
        self.given.splice(..0, weaker.given);
    }

    /// The same, of variables. `names` has each as `VARIABLE=option`, with a `?` after a flag.
    pub(super) fn put_variables_beneath(&mut self, prefix: &str, names: &'static str) {
        let mut weaker = Self::default();
        for (variable, name) in names.split_whitespace().filter_map(|it| it.split_once('=')) {
            let variable = format!("{prefix}{variable}");
            let Ok(value) = std::env::var(&variable) else { continue };
            // Or a list would have both.
            if self.peek(name).is_some() {
                continue;
            }
            match name.strip_suffix('?') {
                None => weaker.add(name, value, Some(variable)),
                Some(flag) if is_on(&value) || value == flag => {
                    weaker.add(flag, String::new(), Some(variable))
                }
                Some(_) => {}
            }
        }
        self.put_beneath(weaker);
    }

    fn all<'a>(&'a self, names: &[&str]) -> Vec<&'a Given> {
        self.given
            .iter()
            .filter(|it| names.contains(&it.name))
            .inspect(|it| it.is_honoured.set(true))
            .collect()
    }

    pub(super) fn has(&self, name: &str) -> bool {
        self.get(name).is_some()
    }

    pub(super) fn get(&self, name: &str) -> Option<&str> {
        self.all(&[name]).pop().map(|it| &*it.value)
    }

    /// The same, without taking it for honoured.
    pub(super) fn peek(&self, name: &str) -> Option<&str> {
        self.given.iter().rfind(|it| it.name == name).map(|it| &*it.value)
    }

    /// For those that need nothing done, whatever their values.
    pub(super) fn accept(&self, names: &[&str]) {
        self.all(names);
    }

    /// Of options that exclude each other: the one that holds, and whether the command line has several.
    pub(super) fn latest(&self, names: &[&str]) -> (Option<&'static str>, bool) {
        let all = self.all(names);
        (
            all.last().map(|it| it.name),
            !all.iter().filter(|it| it.place.is_none()).map(|it| it.name).all_equal(),
        )
    }

    /// The items between commas, of every time that it was given.
    pub(super) fn list(&self, name: &str) -> Vec<&str> {
        self.all(&[name])
            .into_iter()
            .flat_map(|it| super::hosts::items(&it.value))
            .filter(|it| !it.is_empty())
            .collect()
    }

    pub(super) fn read<T>(
        &self,
        name: &str,
        reader: impl FnOnce(&str) -> Option<T>,
    ) -> Result<Option<T>> {
        let Some(given) = self.all(&[name]).pop() else { return Ok(None) };
        let invalid =
            || anyhow!(Misuse(format!("{}Invalid --{name} specification", self.place_of(name))));
        reader(&given.value).map(Some).ok_or_else(invalid)
    }

    /// A count of at least one.
    pub(super) fn count(&self, name: &str) -> Result<Option<u64>> {
        self.read(name, |it| it.parse::<u32>().ok().filter(|&it| it > 0).map(u64::from))
    }

    /// To start a message about an option.
    pub(super) fn place_of(&self, name: &str) -> String {
        let given = self.given.iter().rfind(|it| it.name == name);
        given.and_then(|it| it.place.as_ref()).map(|it| format!("{it}: ")).unwrap_or_default()
    }

    /// For one that asks for what is so anyway, with any of these values.
    pub(super) fn take_for_granted(&self, name: &str, values: &[&str]) {
        let granted = self
            .given
            .iter()
            .filter(|it| it.name == name && values.contains(&&*it.value.to_lowercase()));
        granted.for_each(|it| it.is_honoured.set(true));
    }

    pub(super) fn warn(&self, message: &str) {
        say(&format!("{}: warning: {message}", self.command));
    }

    /// Refuses what is left of `essential`, without which the command would do something else, and
    /// warns of all else that is.
    pub(super) fn finish(&self, essential: &str) -> Result<()> {
        self.take_for_granted("clusters", &["all", CLUSTER]);
        self.accept(&["verbose"]);
        let left = self
            .given
            .iter()
            .rev()
            .unique_by(|it| it.name)
            .filter(|it| !it.is_honoured.get())
            .collect_vec();
        let show = |it: &Given| {
            format!(
                "{}--{}{}{}",
                self.place_of(it.name),
                it.name,
                if it.value.is_empty() { "" } else { "=" },
                it.value
            )
        };
        if let Some(it) = left
            .iter()
            .find(|it| it.name == "clusters" || essential.split_whitespace().contains(it.name))
        {
            bail!("{} is not supported by Apportion", show(it));
        }
        for it in left.iter().rev() {
            self.warn(&format!("{} is not supported by Apportion, and is ignored", show(it)));
        }
        Ok(())
    }
}

/// Of a variable that stands for a flag.
fn is_on(value: &str) -> bool {
    ["", "yes", "true"].contains(&&*value.to_lowercase())
        || value.parse().is_ok_and(|it: i64| it != 0)
}

/// Any prefix will do that is of only one.
fn find_long(command: &Command, word: &str) -> Result<Known, String> {
    let word = word.replace('_', "-");
    let exact = known(command).find(|it| it.long == word);
    let mut begun = known(command).filter(|it| it.long.starts_with(&word));
    match (exact, begun.next(), begun.next()) {
        (Some(it), ..) | (None, Some(it), None) => Ok(it),
        (None, Some(_), Some(_)) => Err(format!("option '--{word}' is ambiguous")),
        (None, None, _) => Err(format!("unrecognized option '--{word}'")),
    }
}
