//! Preflight checks of the application's connection string and JVM options.

use super::replies::MongoConfig;
use crate::{
    engine::preflight,
    model::{diagnosis::Severity::*, request::SystemOptions},
};
use std::time::Duration;

const DEFAULT_ELECTION_TIMEOUT_MS: u64 = 10_000;
/// The time for the vote and the catch-up phase that follow the election timeout.
const ELECTION_DURATION_MS: u64 = 2_000;
const DEFAULT_SELECTION_TIMEOUT_MS: u64 = 30_000;
const DEFAULT_CONNECT_TIMEOUT_MS: u64 = 10_000;
const MAX_DNS_TTL_SECONDS: i64 = 60;

pub struct MongoConnectionString<'a> {
    pub options: &'a SystemOptions,
    pub is_majority_default: bool,
}

impl MongoConnectionString<'_> {
    fn get_option(&self, name: &str) -> Option<&str> {
        self.options.iter().find(|(key, _)| key.eq_ignore_ascii_case(name)).map(|(_, value)| value.as_str())
    }

    pub fn has_option_value(&self, name: &str, value: &str) -> bool {
        self.get_option(name).is_some_and(|actual_value| actual_value.eq_ignore_ascii_case(value))
    }

    /// Returns `None` if option `name` is absent, invalid or 0, which means no timeout.
    fn get_timeout_ms(&self, name: &str) -> Option<u64> {
        self.get_option(name)?.parse().ok().filter(|&timeout_ms| timeout_ms > 0)
    }

    pub fn audit_timeouts(
        &self,
        config: Option<&MongoConfig>,
        startup_timeout: Option<Duration>,
        audit: &mut preflight::PreflightReport,
    ) {
        let election_timeout_ms =
            config.and_then(|config| config.other_fields.get("settings")?.get("electionTimeoutMillis")?.as_u64());
        let election_ms =
            election_timeout_ms.unwrap_or(DEFAULT_ELECTION_TIMEOUT_MS).saturating_add(ELECTION_DURATION_MS);
        let (operation_timeout_ms, recommended_timeout_ms) =
            (self.get_timeout_ms("timeoutMS"), election_ms.saturating_add(3000));
        let selection_timeout_ms = self
            .get_timeout_ms("serverSelectionTimeoutMS")
            .unwrap_or(DEFAULT_SELECTION_TIMEOUT_MS)
            .min(operation_timeout_ms.unwrap_or(u64::MAX));
        let connect_timeout_ms = if self.has_option_value("connectTimeoutMS", "0") {
            u64::MAX
        } else {
            self.get_timeout_ms("connectTimeoutMS").unwrap_or(DEFAULT_CONNECT_TIMEOUT_MS)
        };
        if selection_timeout_ms < election_ms {
            let message = format!(
                "A client waits {selection_timeout_ms} ms for a primary, and an election takes about {election_ms} ms. Every failover then reaches the application as errors."
            );
            audit.add_finding(Warning, "selection-timeout", message, format!("Set serverSelectionTimeoutMS, and any timeoutMS, to {recommended_timeout_ms} or more; or retry, at start-up too."));
        }
        if connect_timeout_ms >= selection_timeout_ms {
            let message =
                "One connection attempt to an unresponsive member can use up the whole server selection timeout.";
            audit.add_finding(
                Warning,
                "connect-timeout",
                message,
                format!("Set connectTimeoutMS={}.", (selection_timeout_ms / 4).min(3000)),
            );
        }
        if self.get_timeout_ms("socketTimeoutMS").or(operation_timeout_ms).is_none() {
            let message =
                "Operations have no timeout. If the primary becomes unresponsive, they hang until TCP times out.";
            audit.add_finding(
                Warning,
                "socket-timeout",
                message,
                "Set timeoutMS, or with an older driver socketTimeoutMS, above your slowest query.",
            );
        }
        match startup_timeout.map(|startup_timeout| startup_timeout.as_millis()) {
            Some(startup_timeout) if startup_timeout < u128::from(election_ms) => {
                let message = format!(
                    "Start-up has {startup_timeout} ms, and an election takes about {election_ms} ms. An application that starts during an election is killed, whatever its timeouts."
                );
                audit.add_finding(
                    Warning,
                    "startup-budget",
                    message,
                    format!("Allow start-up more than {recommended_timeout_ms} ms, or start without waiting for the database."),
                );
            }
            Some(startup_timeout) if startup_timeout <= u128::from(selection_timeout_ms) => {
                let message = format!(
                    "A client may wait {selection_timeout_ms} ms for a primary, and start-up has {startup_timeout} ms. It is killed before it can report the error."
                );
                audit.add_finding(
                    Warning,
                    "startup-budget",
                    message,
                    format!(
                        "Set serverSelectionTimeoutMS between {election_ms} and {startup_timeout}, or allow start-up more time."
                    ),
                );
            }
            _ => {}
        }
    }

    pub fn audit_consistency_options(&self, audit: &mut preflight::PreflightReport) {
        let is_replication_required =
            self.get_option("w").map_or(self.is_majority_default, |write_concern| !["0", "1"].contains(&write_concern));
        if !is_replication_required {
            let message = "A write is acknowledged by the primary alone, and a failover can roll it back.";
            audit.add_finding(Warning, "write-concern", message, "Set w=majority&wtimeoutMS=15000.");
        } else if self.get_timeout_ms("wtimeoutMS").or(self.get_timeout_ms("timeoutMS")).is_none() {
            let message = "The write concern has no timeout, so writes hang while too few members are up.";
            audit.add_finding(
                Warning,
                "write-time-limit",
                message,
                "Set timeoutMS or wtimeoutMS. A write that times out may still have happened.",
            );
        }
        if self.get_option("readPreference").is_some_and(|mode| !mode.eq_ignore_ascii_case("primary")) {
            let message = "Reads can go to a secondary. They may then be stale, and a health check that reads passes while writes fail.";
            audit.add_finding(
                Warning,
                "read-preference",
                message,
                "Set readPreference=primary here, and relax it for single queries.",
            );
        }
        if self.has_option_value("apiStrict", "true") || self.has_option_value("serverApiStrict", "true") {
            let message =
                "The strict Stable API refuses replSetGetStatus, so a health check that uses it always fails.";
            audit.add_finding(
                Warning,
                "strict-api",
                message,
                "Check health with `hello`, or through a client without apiStrict.",
            );
        }
    }
}

pub fn audit_jvm_options(options: &str, audit: &mut preflight::PreflightReport) {
    let get_property = |name: &str| {
        options
            .split_whitespace()
            .rev()
            .find_map(|option| option.trim_matches(['"', '\'']).strip_prefix(&format!("-D{name}")))
    };
    let get_seconds = |name| get_property(name)?.strip_prefix('=')?.parse::<i64>().ok();
    let has_security_manager =
        get_property("java.security.manager").is_some_and(|value| !["=allow", "=disallow"].contains(&value));
    let message = match get_seconds("sun.net.inetaddr.ttl") {
        Some(ttl) if (0..=MAX_DNS_TTL_SECONDS).contains(&ttl) => return,
        Some(ttl) if ttl > 0 => {
            format!("The JVM caches DNS results for {ttl} s, so it keeps connecting to a member's old address.")
        }
        None if get_property("networkaddress.cache.ttl").is_some() => {
            "-Dnetworkaddress.cache.ttl has no effect: it is a security property, not a system property.".into()
        }
        None if !has_security_manager => return,
        _ => "The JVM caches DNS results forever, so it never finds a member whose address has changed.".into(),
    };
    audit.add_finding(
        Warning,
        "jvm-dns-cache",
        message,
        "Set -Dsun.net.inetaddr.ttl=30, or networkaddress.cache.ttl=30 in java.security.",
    );
}
