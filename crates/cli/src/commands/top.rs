//! `top`.

use std::io::{self, IsTerminal, Write};
use std::time::Duration;

use anyhow::Result;
use apportion_api::overview::Overview;
use apportion_api::roster::NodeState;
use apportion_api::{Arrays, ClientError, JobFilter, State};
use apportion_front::shares::{amount, utilization, with_resource};
use apportion_front::time;
use apportion_notation::name::printable;
use clap::Args;
use crossterm::event::{self, Event, KeyCode, KeyEvent, KeyModifiers};
use crossterm::style::{Attribute, Print};
use crossterm::terminal::{self, Clear, ClearType};
use crossterm::{cursor, execute, queue};
use itertools::Itertools;
use signal_hook::consts::{SIGHUP, SIGINT, SIGTERM};
use signal_hook::iterator::Signals;

use super::{jobs, nodes, shares};
use crate::connection::Connection;
use crate::table::Table;
use crate::values;

const KEYS: &str = "a all   s shares   j jobs   n nodes   ↑↓ scroll   q quit";
/// Held jobs go last, if there are no more than this before the others.
const HELD_PASSED: u32 = 1000;
/// How many lines there are, when there is no terminal to say.
const USUAL_HEIGHT: usize = 60;

#[derive(Debug, Args)]
pub(crate) struct Top {
    /// How often to look
    #[arg(long, value_name = "DURATION", default_value = "2s", value_parser = values::at_least::<100>)]
    every: Duration,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Pane {
    Shares,
    Jobs,
    Nodes,
}

/// What is on the screen.
#[derive(Debug, Default)]
struct View {
    /// With none, all three.
    pane: Option<Pane>,
    /// How many of its rows are scrolled past.
    skipped: usize,
}

/// Without a terminal it prints one frame.
pub(crate) fn top(mut connection: Connection, &Top { every }: &Top) -> Result<()> {
    let mut view = View::default();
    if !io::stdout().is_terminal() {
        return Ok(writeln!(
            io::stdout(),
            "{}",
            view.frame(&mut connection, USUAL_HEIGHT)?.join("\n")
        )?);
    }
    connection.set_patience(Duration::from_millis(300));
    let _screen = Screen::take()?;
    loop {
        let (width, height) =
            terminal::size().map(|(width, height)| (width.into(), usize::from(height)))?;
        let height = height.saturating_sub(1);
        let lines = match view.frame(&mut connection, height) {
            Err(error) if error.is::<ClientError>() => {
                vec![printable(&format!("{error}; trying again"))]
            }
            frame => frame?,
        };
        draw(&lines, width, height)?;
        if event::poll(every)?
            && let Event::Key(key) = event::read()?
            && !view.obey(key, height)
        {
            return Ok(());
        }
    }
}

impl View {
    /// False for a key that quits.
    fn obey(&mut self, KeyEvent { code, modifiers, .. }: KeyEvent, height: usize) -> bool {
        let show = |pane| Self { pane, skipped: 0 };
        match code {
            KeyCode::Char('c') if modifiers.contains(KeyModifiers::CONTROL) => return false,
            KeyCode::Char('q') | KeyCode::Esc => return false,
            KeyCode::Char('a') => *self = show(None),
            KeyCode::Char('s') => *self = show(Some(Pane::Shares)),
            KeyCode::Char('j') => *self = show(Some(Pane::Jobs)),
            KeyCode::Char('n') => *self = show(Some(Pane::Nodes)),
            KeyCode::Down => self.skipped += 1,
            KeyCode::PageDown | KeyCode::Char(' ') => self.skipped += height / 2,
            KeyCode::Up => self.skipped = self.skipped.saturating_sub(1),
            KeyCode::PageUp => self.skipped = self.skipped.saturating_sub(height / 2),
            KeyCode::Home => self.skipped = 0,
            _ => {}
        }
        true
    }

    fn frame(&mut self, connection: &mut Connection, height: usize) -> Result<Vec<String>> {
        let overview = connection.overview()?;
        let mut lines = summary(&overview);
        let panes = self.pane.map_or(vec![Pane::Shares, Pane::Jobs, Pane::Nodes], |it| vec![it]);
        let most = (height + self.skipped) as u32;
        let tables: Vec<String> =
            panes.into_iter().map(|it| it.table(connection, &overview, most)).try_collect()?;
        let lengths = tables.iter().map(|it| it.lines().count()).collect_vec();
        let rooms = divide(height.saturating_sub(lines.len() + tables.len()), &lengths);
        let hidden = lengths.iter().zip(&rooms).map(|(length, room)| length - room);
        self.skipped = self.skipped.min(hidden.clone().max().unwrap_or(0));
        for ((table, room), hidden) in tables.iter().zip(&rooms).zip(hidden) {
            let rows = table.lines().skip(1 + self.skipped.min(hidden));
            lines.push(String::new());
            lines.extend(table.lines().take(1).chain(rows).take(*room).map(str::to_owned));
        }
        Ok(lines)
    }
}

/// Lines for each table, shared as fairly as anything else here: none gets more than it wants.
fn divide(mut lines: usize, wants: &[usize]) -> Vec<usize> {
    let mut rooms = vec![0; wants.len()];
    for (served, index) in (0..wants.len()).sorted_by_key(|&it| wants[it]).enumerate() {
        rooms[index] = wants[index].min(lines / (wants.len() - served));
        lines -= rooms[index];
    }
    rooms
}

impl Pane {
    fn table(self, connection: &mut Connection, overview: &Overview, most: u32) -> Result<String> {
        Ok(match self {
            Self::Shares => shares::draw_brief(&overview.shares),
            Self::Jobs => {
                let of = |state| JobFilter {
                    states: vec![state],
                    arrays: Arrays::Whole,
                    ..JobFilter::default()
                };
                let mut rows = connection.first_jobs(of(State::Running), most)?;
                rows.extend(connection.first_jobs(of(State::Pending), most + HELD_PASSED)?);
                rows.sort_by_key(|it| {
                    it.state != State::Running && it.wait.as_deref() == Some("held")
                });
                let mut table = Table::new(jobs::HEADINGS);
                rows.into_iter()
                    .unique_by(|it| it.id)
                    .take(most as usize)
                    .for_each(|it| table.push(jobs::cells(it)));
                table.render_within(usize::MAX)
            }
            Self::Nodes => {
                let mut rows = connection.nodes()?;
                rows.sort_by_key(|it| matches!(it.state, NodeState::Up | NodeState::Login));
                rows.truncate(most as usize);
                nodes::table(rows).render_within(usize::MAX)
            }
        })
    }
}

fn summary(overview: &Overview) -> Vec<String> {
    let Overview { running, waiting, .. } = overview;
    let nodes = overview.nodes.iter().map(|(state, count)| format!("{count} {state}")).join(", ");
    let mut uses = utilization(overview).map(|(resource, held, whole)| {
        format!("{} of {}", amount(resource, held), with_resource(resource, whole))
    });
    let nodes = if nodes.is_empty() { "none" } else { &nodes };
    let lines = [
        format!(
            "{}   jobs: {running} running, {waiting} waiting   nodes: {nodes}",
            time::show(overview.at)
        ),
        format!("held: {}", uses.join(", ")),
    ];
    let standstill = overview.standstill.iter().map(|it| format!("stopped: {it}"));
    lines.into_iter().chain(standstill).map(|it| printable(&it)).collect()
}

fn draw(lines: &[String], width: usize, height: usize) -> io::Result<()> {
    let mut out = crate::table::stdout();
    let body = lines.iter().map(String::as_str).chain(std::iter::repeat("")).take(height);
    let mut follows_gap = false;
    for (row, line) in body.chain([KEYS]).enumerate() {
        let is_heading = std::mem::replace(&mut follows_gap, line.is_empty()) || row == height;
        let style = if is_heading { Attribute::Reverse } else { Attribute::Reset };
        let line = console::truncate_str(line, width, "…");
        queue!(
            out,
            cursor::MoveTo(0, row as u16),
            Clear(ClearType::UntilNewLine),
            Print(style),
            Print(line),
            Print(Attribute::Reset)
        )?;
    }
    out.flush()
}

/// The terminal's other screen, in raw mode, until this is dropped or a signal ends the process.
struct Screen;

impl Screen {
    fn take() -> io::Result<Self> {
        let mut signals = Signals::new([SIGHUP, SIGINT, SIGTERM])?;
        std::thread::spawn(move || {
            let signal = signals.forever().next().unwrap_or(0);
            drop(Self);
            std::process::exit(128 + signal)
        });
        terminal::enable_raw_mode()?;
        execute!(io::stdout(), terminal::EnterAlternateScreen, cursor::Hide).map(|()| Self)
    }
}

impl Drop for Screen {
    fn drop(&mut self) {
        let _ = execute!(io::stdout(), cursor::Show, terminal::LeaveAlternateScreen);
        let _ = terminal::disable_raw_mode();
    }
}
