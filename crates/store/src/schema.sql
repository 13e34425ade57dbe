-- Records are MessagePack with named fields and a checksum; records.rs has their types. Times are
-- milliseconds since 1970. The types are SQLite's, and are translated for PostgreSQL. Nothing is
-- numbered by a sequence, so a copy of the rows is a copy of everything. tables.rs lists them too.

CREATE TABLE server (
    -- Raised by each server that opens the store. One with a lower number may not write.
    epoch INTEGER NOT NULL,
    -- No job gets a lower id. A restore raises it, and so does forgetting jobs.
    first_id INTEGER NOT NULL,
    -- Either of these keeps servers out.
    backed_up INTEGER,
    moved_to TEXT
);
INSERT INTO server VALUES (0, 1, NULL, NULL);

-- Where agents can reach a server, and when it last said so.
CREATE TABLE addresses (address TEXT PRIMARY KEY, announced INTEGER NOT NULL) WITHOUT ROWID;

CREATE TABLE settings (name TEXT PRIMARY KEY, value BLOB NOT NULL);

CREATE TABLE nodes (name TEXT PRIMARY KEY, record BLOB NOT NULL) WITHOUT ROWID;

-- A job, whose id is this one; or an array, whose tasks have the ids after it, up to `last`.
-- Its rows are narrow, since searches walk them and each start and end rewrites one.
CREATE TABLE submissions (
    id INTEGER PRIMARY KEY,
    last INTEGER NOT NULL,
    uid INTEGER NOT NULL,
    key BLOB NOT NULL,
    -- These four repeat the job's record, for searches. The last two are in lower case.
    owner TEXT NOT NULL,
    queue TEXT NOT NULL,
    public_words TEXT NOT NULL,
    private_words TEXT NOT NULL,
    running INTEGER NOT NULL DEFAULT 0,
    succeeded INTEGER NOT NULL DEFAULT 0,
    failed INTEGER NOT NULL DEFAULT 0,
    cancelled INTEGER NOT NULL DEFAULT 0,
    ended INTEGER,
    UNIQUE (uid, key)
);

CREATE TABLE records (submission INTEGER PRIMARY KEY, job BLOB NOT NULL, command BLOB NOT NULL);

-- The submissions that have not ended, with what is erased when they do.
CREATE TABLE live (
    submission INTEGER PRIMARY KEY,
    environment INTEGER NOT NULL,
    -- The held tasks, as a Roaring bitmap of offsets from the first.
    held BLOB,
    script BLOB
);
CREATE INDEX live_by_environment ON live (environment);

-- Shared by content, since one shell's submissions all have the same. The id is that of the
-- submission which brought it.
CREATE TABLE environments (id INTEGER PRIMARY KEY, digest BLOB NOT NULL UNIQUE, entries BLOB NOT NULL);

CREATE TABLE attempts (
    job INTEGER NOT NULL,
    number INTEGER NOT NULL,
    record BLOB NOT NULL,
    PRIMARY KEY (job, number)
) WITHOUT ROWID;

-- Jobs that were cancelled while they were not running.
CREATE TABLE cancellations (last INTEGER PRIMARY KEY, first INTEGER NOT NULL, record BLOB NOT NULL);

-- What administrators did. The key is that of a request which must not be carried out twice.
CREATE TABLE acts (id INTEGER PRIMARY KEY, key BLOB UNIQUE, record BLOB NOT NULL);

-- What each user did in each queue on each day, which is written as 20300301. It outlasts the jobs.
CREATE TABLE totals (
    day INTEGER NOT NULL,
    queue TEXT NOT NULL,
    owner TEXT NOT NULL,
    record BLOB NOT NULL,
    PRIMARY KEY (day, queue, owner)
) WITHOUT ROWID;

-- Who held what during a period of this length.
CREATE TABLE samples (
    length INTEGER NOT NULL,
    start INTEGER NOT NULL,
    record BLOB NOT NULL,
    PRIMARY KEY (length, start)
);

-- Runs of events, each under the number of its last.
CREATE TABLE events (last INTEGER PRIMARY KEY, record BLOB NOT NULL);

CREATE TABLE tokens (id TEXT PRIMARY KEY, record BLOB NOT NULL) WITHOUT ROWID;

CREATE TABLE frameworks (id TEXT PRIMARY KEY, record BLOB NOT NULL) WITHOUT ROWID;

CREATE TABLE framework_tasks (job INTEGER PRIMARY KEY, record BLOB NOT NULL);
