//! Access lists, which both schedulers write as `user,user group,group`.

use std::rc::Rc;

use indexmap::IndexSet;
use itertools::Itertools;

use crate::draft::{Draft, Origin, Section};
use crate::setting::Setting;
use crate::source::Result;

/// Who may submit to a queue: in YARN, anyone whom it or a queue above it admits.
#[derive(Clone, Debug)]
pub(super) struct Access<'a> {
    /// None for everyone.
    members: Option<Rc<IndexSet<String>>>,
    root_submitters: Option<&'a Setting>,
    root_administrators: Option<&'a Setting>,
}

impl<'a> Access<'a> {
    pub(super) fn of_root(
        submit: Option<&'a Setting>,
        administer: Option<&'a Setting>,
    ) -> Result<Self> {
        let members = submit.map(principals).transpose()?.flatten().map(Rc::new);
        Ok(Self { members, root_submitters: submit, root_administrators: administer })
    }

    /// Writes the `members` and `admins` of a queue within this one, and gives its access.
    pub(super) fn within(
        &self,
        path: &str,
        [submit, administer]: [Option<&Setting>; 2],
        draft: &mut Draft,
    ) -> Result<Self> {
        let (queue, is_top) = (Section::queue(path), !path.contains('/'));
        let mut access = self.clone();
        if let Some(submit) = submit {
            match (&mut access.members, principals(submit)?) {
                (Some(members), Some(own)) => Rc::make_mut(members).extend(own),
                (members, None) => *members = None,
                (None, Some(_)) => draft.ledger.dropped(
                    submit,
                    "it keeps nobody out in YARN, where a queue above it admits everyone; to \
                     enforce it, write it as `members`",
                ),
            }
        }
        let stated = submit.filter(|it| self.members.is_some() || it.text() == "*");
        if is_top || stated.is_some() {
            let members = access
                .members
                .as_ref()
                .map_or(vec!["*"], |it| it.iter().map(String::as_str).collect());
            let origin = Origin::or(stated.or(self.root_submitters), "the root admits everyone");
            draft.set(&queue, "members", members, origin)?;
        }
        self.root_submitters.inspect(|it| draft.ledger.implied(it));

        // The root's administrators run queues, whereas those of a policy can also change it.
        let mut admins = IndexSet::new();
        for setting in self.root_administrators.filter(|_| is_top).into_iter().chain(administer) {
            match principals(setting)? {
                None => draft.ledger.dropped(setting, "it would let anyone cancel anyone's jobs"),
                Some(none) if none.is_empty() => draft.ledger.implied(setting),
                Some(more) => {
                    admins.extend(more);
                    draft.set(&queue, "admins", admins.iter().cloned().collect_vec(), setting)?;
                }
            }
        }
        Ok(access)
    }
}

/// None for everyone.
fn principals(list: &Setting) -> Result<Option<IndexSet<String>>> {
    if list.text() == "*" {
        return Ok(None);
    }
    // A leading space says that there are no users, but one after a line break only indents.
    let text = if list.value.trim_end().contains('\n') { list.text() } else { &list.value };
    let (users, groups) = text.split_once(char::is_whitespace).unwrap_or((text, ""));
    let mut principals = IndexSet::new();
    for (prefix, names) in [("", users), ("@", groups)] {
        for name in names.split(',').map(str::trim).filter(|name| !name.is_empty()) {
            if name == "*" {
                return Ok(None);
            }
            if name.contains(char::is_whitespace) {
                return Err(
                    list.error(format!("{name:?} has a space: write user,user group,group"))
                );
            }
            principals.insert(format!("{prefix}{}", list.check_name(name)?));
        }
    }
    Ok(Some(principals))
}
