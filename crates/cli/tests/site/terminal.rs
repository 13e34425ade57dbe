//! Commands that need a terminal.

use std::fs::File;
use std::io::{Read, Write};
use std::process::{Child, Stdio};
use std::sync::{Arc, Mutex};

use nix::pty::{Winsize, openpty};

use super::{Site, eventually};

/// A command at a terminal of its own.
pub(crate) struct Terminal {
    pub(crate) child: Child,
    keys: File,
    pub(crate) screen: Arc<Mutex<String>>,
}

impl Terminal {
    pub(crate) fn open(site: &Site, line: &str) -> Self {
        Self::of_width(site, line, 99)
    }

    pub(crate) fn of_width(site: &Site, line: &str, columns: u16) -> Self {
        let pair =
            openpty(&Winsize { ws_row: 31, ws_col: columns, ws_xpixel: 0, ws_ypixel: 0 }, None)
                .unwrap();
        let end = || Stdio::from(pair.slave.try_clone().unwrap());
        let child = site
            .command(line)
            .envs([("SHELL", "/bin/sh"), ("TERM", "xterm")])
            .stdin(end())
            .stdout(end())
            .stderr(end())
            .spawn()
            .unwrap();
        let (keys, screen) = (File::from(pair.master), Arc::new(Mutex::new(String::new())));
        let (mut output, shown) = (keys.try_clone().unwrap(), Arc::clone(&screen));
        std::thread::spawn(move || {
            let mut buffer = [0; 4096];
            while let Ok(length @ 1..) = output.read(&mut buffer) {
                shown.lock().unwrap().push_str(&String::from_utf8_lossy(&buffer[..length]));
            }
        });
        Self { child, keys, screen }
    }

    pub(crate) fn expect(&mut self, typed: &str, shown: &str) {
        self.keys.write_all(typed.as_bytes()).unwrap();
        eventually(&format!("the terminal showed `{shown}`"), || {
            self.screen.lock().unwrap().contains(shown)
        });
    }

    pub(crate) fn leave(mut self, typed: &str) -> Option<i32> {
        self.keys.write_all(typed.as_bytes()).unwrap();
        self.child.wait().unwrap().code()
    }
}
