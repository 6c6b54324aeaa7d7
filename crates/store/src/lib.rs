//! Records and transactions.
