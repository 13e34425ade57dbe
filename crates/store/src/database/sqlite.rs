//! SQLite, in a file or in memory.

use std::cell::Cell;
use std::fs::File;
use std::io::ErrorKind;
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use rusqlite::config::DbConfig;
use rusqlite::types::{Assign, ValueRef};
use rusqlite::{Connection, ErrorCode, OpenFlags, ToSql, params_from_iter};

use super::{Access, Database, Transaction, write_ahead_log};
use crate::row::{Row, Value};
use crate::{Error, Result};

/// How long to wait for another connection's lock.
const PATIENCE: Duration = Duration::from_secs(5);
/// A larger file is not read whole at each start. Its damage is found by the read that meets it.
const MOST_BYTES_CHECKED_AT_START: u64 = 64 << 20;

/// A database in this process.
#[derive(Clone, Debug)]
pub struct Memory {
    name: String,
    /// SQLite frees the database with its last connection.
    anchor: Arc<Mutex<Option<Connection>>>,
}

impl Memory {
    pub(crate) fn new() -> Self {
        static COUNT: AtomicU64 = AtomicU64::new(0);
        let number = COUNT.fetch_add(1, Ordering::Relaxed);
        Self { name: format!("file:/apportion-{number}?vfs=memdb"), anchor: Arc::default() }
    }
}

#[derive(Debug)]
pub(crate) struct Sqlite {
    connection: Connection,
    /// Whether to look for damage before the first write.
    check_first: bool,
    damaged: Cell<bool>,
}

impl From<rusqlite::Error> for Error {
    fn from(error: rusqlite::Error) -> Self {
        match error.sqlite_error_code() {
            Some(ErrorCode::DatabaseCorrupt) => Self::Damaged(error.to_string()),
            Some(ErrorCode::NotADatabase) => Self::Damaged(format!("in its header: {error}")),
            _ => Self::Database(error.to_string()),
        }
    }
}

impl ToSql for Value<'_> {
    fn to_sql(&self, assign: Assign) -> rusqlite::Result<()> {
        let borrowed = match self {
            Self::Null => ValueRef::Null,
            Self::Integer(number) => ValueRef::Integer(*number),
            Self::Text(text) => ValueRef::Text(text.as_bytes()),
            Self::Blob(bytes) => ValueRef::Blob(bytes),
        };
        borrowed.to_sql(assign)
    }
}

fn value(stored: ValueRef) -> Value {
    match stored {
        // No column has reals, so one is damage, and is reported as a missing value.
        ValueRef::Null | ValueRef::Real(_) => Value::Null,
        ValueRef::Integer(number) => Value::Integer(number),
        ValueRef::Text(text) => Value::Text(String::from_utf8_lossy(text)),
        ValueRef::Blob(bytes) => Value::Blob(bytes.into()),
    }
}

impl Sqlite {
    /// Unless only to read, it makes a missing file, which only this user can read.
    pub(crate) fn file(path: &Path, access: Access) -> Result<Self> {
        // Or SQLite would take some names for URIs.
        let path = &std::path::absolute(path)?;
        write_ahead_log::check(path)?;
        if access == Access::Read {
            if !path.try_exists()? {
                return Err(Error::Empty(path.display().to_string()));
            }
            return Self::open(path, OpenFlags::SQLITE_OPEN_READ_ONLY);
        }
        match File::options().create_new(true).write(true).mode(0o600).open(path) {
            Err(error) if error.kind() != ErrorKind::AlreadyExists => return Err(error.into()),
            _ => {}
        }
        let mut sqlite = Self::open(path, OpenFlags::SQLITE_OPEN_READ_WRITE)?;
        sqlite.check_first = access == Access::Lead;
        sqlite.checkpoint_on_close(false)?;
        Ok(sqlite)
    }

    pub(crate) fn memory(memory: &Memory) -> Result<Self> {
        let open = || Self::open(Path::new(&memory.name), OpenFlags::default());
        let mut anchor = memory.anchor.lock().expect("nothing panics while holding it");
        if anchor.is_none() {
            *anchor = Some(open()?.connection);
        }
        open()
    }

    /// An empty file that is thrown away unless it is filled, and so needs no journal.
    pub(crate) fn draft(path: &Path) -> Result<Self> {
        let sqlite = Self::file(path, Access::Write)?;
        sqlite.connection.execute_batch("PRAGMA journal_mode = OFF; PRAGMA synchronous = OFF")?;
        Ok(sqlite)
    }

    fn open(path: &Path, flags: OpenFlags) -> Result<Self> {
        let connection =
            Connection::open_with_flags(path, flags | OpenFlags::SQLITE_OPEN_NO_MUTEX)?;
        connection.set_prepared_statement_cache_capacity(128);
        connection.busy_timeout(PATIENCE)?;
        Ok(Self { connection, check_first: false, damaged: Cell::new(false) })
    }

    fn checkpoint_on_close(&self, on: bool) -> Result<()> {
        self.connection.set_db_config(DbConfig::SQLITE_DBCONFIG_NO_CKPT_ON_CLOSE, !on)?;
        Ok(())
    }

    fn pragma(&self, name: &str) -> Result<u32> {
        Ok(self.connection.pragma_query_value(None, name, |row| row.get(0))?)
    }

    /// Runs `quick_check` or `integrity_check`, which name the page or the index at fault.
    fn inspect(&self, pragma: &str) -> Result<()> {
        let sql = format!("PRAGMA {pragma}(1)");
        let finding = match self.connection.query_row(&sql, [], |row| row.get::<_, String>(0)) {
            Ok(finding) if finding == "ok" => return Ok(()),
            Ok(finding) => finding.lines().last().unwrap_or_default().to_owned(),
            Err(error) if error.sqlite_error_code() == Some(ErrorCode::DatabaseCorrupt) => {
                format!("in its list of tables, or its length: {error}")
            }
            Err(error) => return Err(error.into()),
        };
        self.preserve();
        Err(Error::Damaged(finding))
    }

    /// SQLite's own error does not say where damage is.
    fn explain(&self, error: rusqlite::Error) -> Error {
        if error.sqlite_error_code() != Some(ErrorCode::DatabaseCorrupt) {
            return error.into();
        }
        self.preserve();
        match self.inspect("quick_check") {
            Err(found @ Error::Damaged(_)) => found,
            _ => error.into(),
        }
    }
}

impl Database for Sqlite {
    fn query(
        &self,
        sql: &str,
        parameters: &[Value],
        each: &mut dyn FnMut(Row) -> Result<()>,
    ) -> Result<()> {
        let explain = |error| self.explain(error);
        let mut statement = self.connection.prepare_cached(sql).map_err(explain)?;
        let width = statement.column_count();
        let mut rows = statement.query(params_from_iter(parameters))?;
        while let Some(row) = rows.next().map_err(explain)? {
            let values: Vec<_> = (0..width).map(|it| value(row.get_ref_unwrap(it))).collect();
            each(Row(&values))?;
        }
        Ok(())
    }

    fn write(&self, sql: &str, parameters: &[Value]) -> Result<()> {
        self.query(sql, parameters, &mut |_| Ok(()))
    }

    fn begin(&self, kind: Transaction) -> Result<()> {
        self.write(if kind == Transaction::Snapshot { "BEGIN" } else { "BEGIN IMMEDIATE" }, &[])
    }

    fn commit(&self) -> Result<()> {
        self.write("COMMIT", &[])
    }

    fn rollback(&self) {
        // After some errors, a full disk among them, SQLite has already done it.
        let _ = self.write("ROLLBACK", &[]);
    }

    fn format(&self) -> Result<u32> {
        let format = self.connection.pragma_query_value(None, "user_version", |row| row.get(0));
        format.map_err(|error| self.explain(error))
    }

    fn create(&self, schema: &str, format: u32) -> Result<()> {
        self.connection.execute_batch(schema)?;
        Ok(self.connection.pragma_update(None, "user_version", format)?)
    }

    fn prepare_to_write(&self) -> Result<()> {
        let bytes = u64::from(self.pragma("page_count")?) * u64::from(self.pragma("page_size")?);
        if self.check_first && bytes <= MOST_BYTES_CHECKED_AT_START {
            self.inspect("quick_check")?;
        }
        // Each batch touches much of the index of keys, so the cache and the log get 16 MiB each.
        self.connection.execute_batch(
            "PRAGMA journal_mode = WAL; PRAGMA synchronous = FULL; PRAGMA secure_delete = ON;
             PRAGMA temp_store = MEMORY; PRAGMA cache_size = 4096; PRAGMA wal_autocheckpoint = 4096",
        )?;
        self.checkpoint_on_close(true)
    }

    fn check(&self) -> Result<()> {
        self.inspect("integrity_check")
    }

    fn preserve(&self) {
        self.damaged.set(true);
        let _ = self.checkpoint_on_close(false);
    }

    fn scrub(&self) -> bool {
        if self.damaged.get() {
            return false;
        }
        // It had better try again later than wait for readers.
        let _ = self.connection.busy_timeout(Duration::ZERO);
        let busy =
            self.connection.query_row("PRAGMA wal_checkpoint(TRUNCATE)", [], |row| row.get(0));
        let _ = self.connection.busy_timeout(PATIENCE);
        busy == Ok(false)
    }
}
