//! What the server relies on the store for. Tests that take a [`site::Site`] run on SQLite, and
//! with the feature `postgres-tests` on PostgreSQL too.

/// Makes a test for each database out of each function.
macro_rules! on_each_database {
    ($($name:ident),* $(,)?) => {$(
        mod $name {
            #[test]
            fn sqlite() {
                super::$name(&crate::site::Site::sqlite());
            }

            #[cfg(feature = "postgres-tests")]
            #[test]
            fn postgres() {
                super::$name(&crate::site::Site::postgres());
            }
        }
    )*};
}

mod batches;
mod copies;
mod damage;
#[cfg(feature = "postgres-tests")]
mod failover;
mod history;
mod jobs;
mod locations;
#[cfg(feature = "postgres-tests")]
mod logins;
#[cfg(feature = "postgres-tests")]
#[path = "../postgres/mod.rs"]
mod postgres;
mod samples;
mod site;
mod speed;
