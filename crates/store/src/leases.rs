//! Workers' leases, by the database's clock, so that replicas' clocks need not agree.

use std::time::Duration;

use crate::sql::{Row, sql};
use crate::{Error, Store};

const SELECT: &str =
    "SELECT worker, epoch, expiry - (SELECT now FROM clock), is_revoked, report, load FROM leases";

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Lease {
    pub worker: String,
    pub epoch: i64,
    pub has_expired: bool,
    pub is_revoked: bool,
    /// As given with the grant.
    pub report: Vec<u8>,
    /// As given with the last renewal, and empty before the first.
    pub load: Vec<u8>,
}

impl Store {
    /// False unless the epoch is higher than the stored one.
    pub async fn grant_lease(
        &self,
        worker: &str,
        epoch: i64,
        duration: Duration,
        report: &[u8],
    ) -> Result<bool, Error> {
        let text = "INSERT INTO leases VALUES ($1, $2, (SELECT now FROM clock) + $3, 0, $4, $5) \
            ON CONFLICT (worker) DO UPDATE SET epoch = $2, expiry = excluded.expiry, is_revoked = 0, \
            report = $4, load = $5 WHERE leases.epoch < $2";
        self.write(sql!(text, worker, epoch, milliseconds(duration), report.to_vec(), Vec::<u8>::new())).await
    }

    /// False if it is revoked, missing or of another epoch. One that has merely expired is renewed.
    pub async fn renew_lease(
        &self,
        worker: &str,
        epoch: i64,
        duration: Duration,
        load: &[u8],
    ) -> Result<bool, Error> {
        let text = "UPDATE leases SET expiry = (SELECT now FROM clock) + $3, load = $4 \
            WHERE worker = $1 AND epoch = $2 AND is_revoked = 0";
        self.write(sql!(text, worker, epoch, milliseconds(duration), load.to_vec())).await
    }

    /// False unless it has expired, and was not yet revoked.
    pub async fn revoke_lease(&self, worker: &str, epoch: i64) -> Result<bool, Error> {
        let text = "UPDATE leases SET is_revoked = 1 \
            WHERE worker = $1 AND epoch = $2 AND is_revoked = 0 AND expiry <= (SELECT now FROM clock)";
        self.write(sql!(text, worker, epoch)).await
    }

    /// Unless the worker with that uid has gone, and the lease may be its successor's.
    pub async fn drop_lease(&self, uid: &str) -> Result<(), Error> {
        let text = "DELETE FROM leases WHERE worker IN (SELECT name FROM workers WHERE uid = $1)";
        self.write(sql!(text, uid)).await.map(drop)
    }

    pub async fn lease(&self, worker: &str) -> Result<Option<Lease>, Error> {
        self.rows(sql!(format!("{SELECT} WHERE worker = $1"), worker)).await?.first().map(lease).transpose()
    }

    /// In order of worker.
    pub async fn leases(&self) -> Result<Vec<Lease>, Error> {
        self.rows(sql!(format!("{SELECT} ORDER BY worker"))).await?.iter().map(lease).collect()
    }
}

fn lease(row: &Row) -> Result<Lease, Error> {
    Ok(Lease {
        worker: row.text(0)?,
        epoch: row.integer(1)?,
        has_expired: row.integer(2)? <= 0,
        is_revoked: row.integer(3)? != 0,
        report: row.bytes(4)?.to_vec(),
        load: row.bytes(5)?.to_vec(),
    })
}

/// Rounded up, so that a lease never ends sooner here than for its holder.
fn milliseconds(duration: Duration) -> i64 {
    duration.as_micros().div_ceil(1000).min(u128::from(u64::MAX >> 2)) as i64
}
