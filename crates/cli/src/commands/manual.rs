//! Completions and manual pages, made from the same descriptions as `--help`.

use std::io::Write;
use std::path::Path;

use anyhow::{Context, Result};
use clap::CommandFactory;
use clap_complete::Shell;

use crate::Cli;

pub(crate) fn completions(shell: Shell) -> Result<()> {
    // The library panics if it cannot write.
    let mut script = Vec::new();
    let all = Cli::command();
    // It would offer the hidden ones too.
    let shown = all.get_subcommands().filter(|it| !it.is_hide_set());
    let mut command = clap::Command::new("apportion").args(all.get_arguments()).subcommands(shown);
    clap_complete::generate(shell, &mut command, "apportion", &mut script);
    Ok(std::io::stdout().write_all(&script)?)
}

pub(crate) fn write_pages(folder: &Path) -> Result<()> {
    clap_mangen::generate_to(Cli::command(), folder)
        .with_context(|| format!("cannot write in {}", folder.display()))
}

#[cfg(test)]
mod tests {
    use clap::{Command, CommandFactory, Parser};

    use crate::Cli;

    /// As far as the shell would take it for one command. What it would substitute is a number.
    fn assert_accepted(line: &str) {
        let command = line.replace("$(", "1 >");
        let command = command.split(['>', '&', ')']).next().unwrap();
        let parsed = Cli::try_parse_from(shlex::split(command).unwrap());
        assert!(parsed.is_ok(), "{line}: {}", parsed.unwrap_err());
    }

    fn check(command: &Command, path: &str) {
        let text = command.get_after_help().map(ToString::to_string).unwrap_or_default();
        assert!(text.contains(path), "`{path} --help` has no example");
        for line in text.lines().filter(|it| !it.contains('`')) {
            if let Some(start) = line.find("apportion ") {
                assert_accepted(&line[start..]);
            }
        }
        for within in command.get_subcommands().filter(|it| !it.is_hide_set()) {
            let mut built = within.clone().disable_help_subcommand(true);
            built.build();
            assert_eq!(built.get_about(), within.get_about(), "`{path} --help` says otherwise");
            check(&built, &format!("{path} {}", within.get_name()));
        }
    }

    #[test]
    fn every_command_in_the_manual_is_accepted() {
        let root = std::path::Path::new(env!("CARGO_MANIFEST_DIR")).join("../../docs");
        let pages = std::fs::read_dir(root)
            .unwrap()
            .flat_map(|it| std::fs::read_to_string(it.unwrap().path()));
        let mut count = 0;
        for page in pages {
            let blocks = page.split("```bash\n").skip(1).filter_map(|it| it.split("```").next());
            for line in blocks.flat_map(str::lines).filter(|it| it.starts_with("apportion ")) {
                assert_accepted(line);
                count += 1;
            }
        }
        assert!(count > 10);
    }

    #[test]
    fn every_help_has_an_example_that_is_accepted() {
        check(&Cli::command(), "apportion");
    }
}
