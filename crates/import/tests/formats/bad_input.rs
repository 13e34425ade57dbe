//! Files as people save them, files that are broken, and files that are too much.

use apportion_import::import;
use apportion_notation::document::Document;
use apportion_notation::name::is_printable;

use crate::support::read;
use crate::yarn::{capacity, fair};
use crate::{attempt, htcondor, imported, maui, mesos, refused, slurm};

fn samples() -> [String; 7] {
    [
        capacity("root.queues=a\nroot.a.capacity=[memory=1024,vcores=1]\nqueue-mappings=u:bob:a"),
        fair(
            "<queue name='a'>\n<weight>2</weight><maxResources>9 mb, 1 vcores</maxResources></queue>",
        ),
        mesos::WEIGHTS.into(),
        htcondor::GROUPS.into(),
        maui::SITE.into(),
        slurm::SITE.into(),
        slurm::DUMP.into(),
    ]
}

#[test]
fn the_way_in_which_a_file_is_saved_changes_nothing() {
    for text in samples() {
        let wide = [0xfeff].into_iter().chain(text.encode_utf16()).flat_map(u16::to_le_bytes);
        let saved = [
            format!("\u{feff}{}", text.replace('\n', "\r\n")).into_bytes(),
            text.replace('\n', "\r").into_bytes(),
            format!("\n\n{}\n\n", text.replace('\n', " \t\n")).into_bytes(),
            wide.collect(),
        ];
        for bytes in saved {
            let policy = import(&[Document::new("site", &bytes)]).unwrap().policy;
            assert_eq!(read(&policy), read(&imported(&text).policy), "{policy}");
        }
    }
}

#[test]
fn a_damaged_file_is_imported_or_refused_at_a_line() {
    for text in samples() {
        for position in (0..text.len()).step_by(3) {
            let (before, after) = text.split_at(position);
            for damaged in [
                before.to_owned(),
                format!("{before}é{}", &after[1..]),
                format!("{before}-{after}"),
            ] {
                if let Err(error) = attempt(&[("site", &damaged)]) {
                    assert!(error.to_string().starts_with("site:"), "{error}\n{damaged}");
                }
            }
        }
    }
}

#[test]
fn a_template_that_was_not_rendered_is_refused() {
    let cause = "part of a template";
    refused(&fair("<queue name='a'>\n<weight><%= @weight %></weight></queue>"), "site:4:", cause);
    refused(&fair("\n{% for it in queues %}\n<queue name='a'/>"), "site:4:", cause);
    refused(&fair("<queue name='{{ name }}'/>"), "site:3:", cause);
    refused("# {{ managed }}\nClusterName={{ name }}", "site:2:", cause);
    refused(&capacity("root.queues=${queues}"), "site:2:", "variables are not expanded");
}

#[test]
fn malformed_xml_is_refused_at_its_line() {
    refused(&fair("<queue name='a'>\n</pool>"), "site:4:", "</pool> comes while <queue> is open");
    refused("\n<allocations>\n<queue name='a'>\n", "site:3:", "not well-formed");
    refused("<html/>", "site:1:", "not <html>");
}

#[test]
fn entities_nesting_and_size_are_bounded() {
    let entities = "<!DOCTYPE a [\n<!ENTITY b SYSTEM 'other.xml'>]><allocations>&b;</allocations>";
    refused(entities, "site:2:", "entities are not expanded");
    refused(&"<a>".repeat(100_000), "site:1:", "nested more than 64");
    refused(
        &format!("{}{}", "[".repeat(10_000), "]".repeat(10_000)),
        "site:1:",
        "nested more than 64",
    );
    refused(
        &fair(&("<queue name='a'>".repeat(40) + &"</queue>".repeat(40))),
        "site:3:",
        "at most 32 deep",
    );
    refused(&format!("[{{}}{}]", ",1".repeat(1_000_000)), "site:1:", "at most 1000000 elements");
    let names: Vec<_> = (0..10_001).map(|it| format!("q{it}")).collect();
    refused(&format!("GROUP_NAMES = {}", names.join(",")), "site:1:", "at most 10000 queues");
    refused(&"#".repeat(17 << 20), "site is larger than 16MiB", "");
}

#[test]
fn files_of_two_schedulers_are_not_mixed() {
    let error = attempt(&[("a", maui::SITE), ("b", slurm::SITE)]).unwrap_err().to_string();
    assert!(error.starts_with("a is for Maui, but b is for Slurm"), "{error}");
    refused("queues:\n  - name: a\n", "site:1:", "not a file of");
    refused("# nothing\n", "site:1:", "no settings");
}

#[test]
fn names_and_values_stay_text() {
    let name = r#"a"] 'b' \ # $(c)"#;
    let text =
        format!(r#"[{{"role": {name:?}, "weight": 2, "x\nadmins = [\"bob\"]\u001b[2J": 1}}]"#);
    let imported =
        attempt(&[("one\nadmins = ['bob']", &text), ("two\n", "{\"role\": \"z\"}")]).unwrap();
    let policy = read(&imported.policy);
    assert_eq!((&*policy.queues[0].path, policy.admins.len()), (name, 0));
    assert!(imported.policy.chars().all(|it| it == '\n' || is_printable(it)));
    refused(r#"{"role": "a\u001b[2J", "weight": 1}"#, "site:1:", r"may not contain '\u{1b}'");
    refused("Account - 'a'\nParent - 'a'\nUser - '*'", "site:3:", "cannot be a name");
    refused("Account - 'a'\nParent - 'a'\nUser - '@wheel'", "site:3:", "cannot be a name");
}
