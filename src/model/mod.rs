//! The data types that several modules exchange, and pure functions on them. No I/O and no clock access.

pub mod action;
pub mod address;
pub mod capture;
pub mod collected;
pub mod connection_options;
pub mod diagnosis;
pub mod event;
pub mod journal;
pub mod log;
pub mod records;
pub mod request;
pub mod rule;
pub mod system;
pub mod view;
