//! Whose usage is to be changed, and to what.

use apportion_engine::{ANY, Credential, Identity, Level, Subject};

use crate::{name, quantity};

/// `bob`, `physics/bob`, `queue:physics`, `group:G`, `class:C`, `qos:Q`, or `*` for every user.
pub fn subject(text: &str) -> Result<Subject, String> {
    let kind = text.split_once(':').and_then(|(word, name)| {
        Some((Credential::ALL.into_iter().find(|it| it.word() == word)?, name))
    });
    match kind.unwrap_or((Credential::User, text)) {
        (Credential::User, ANY) => Ok(Subject::Everyone),
        (Credential::User, path) => {
            let (queue, user) =
                path.rsplit_once('/').map_or((None, path), |(queue, user)| (Some(queue), user));
            name::check("user name", user)?;
            queue.into_iter().try_for_each(name::check_queue)?;
            Ok(Subject::User(
                Identity { user: user.to_owned(), groups: Vec::new() },
                queue.map(str::to_owned),
            ))
        }
        (credential, name) => {
            name::check_queue(name)?;
            Ok(Subject::Other(credential, name.to_owned()))
        }
    }
}

/// `10%` of the cluster, or a number of CPUs. Only a `change` may be negative.
pub fn level(text: &str, change: bool) -> Result<Level, String> {
    let number = |text| if change { quantity::signed(text) } else { quantity::number(text) };
    match text.trim().strip_suffix('%').map(number).transpose()? {
        Some(percent) if percent.abs() > 100.0 => Err(format!("{text:?} is more than 100%")),
        Some(percent) => Ok(Level::Fraction(percent / 100.0)),
        None => match number(text)? {
            units if units.abs() > 1e12 => Err(format!("{text:?} is more than a trillion")),
            units => Ok(Level::Units(units)),
        },
    }
}
