//! Samples, what they add up to, and how they are printed.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::fmt::{self, Display};
use std::time::Instant;

use anyhow::Result;
use clap::ValueEnum;
use serde::Serialize;

use super::Case;
use super::machine::Machine;
use crate::client::Output;
use crate::client::output::emit;

pub const NO_SLOWER: f64 = 1.0;
/// How many times its p50 Hibernal's p95 may be.
const MAX_SPREAD: f64 = 2.0;

#[derive(Clone, Default, Serialize)]
pub struct Sample {
    pub value: f64,
    /// Whether the machine had fallen idle beforehand.
    pub idle: bool,
    /// The tier that served each actor.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub tiers: Vec<String>,
    /// The memory in the server's pools beforehand.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub pool_bytes: Option<u64>,
}

impl Sample {
    /// In kibibytes. A size does not depend on how busy the machine is.
    pub fn of_size(bytes: u64) -> Self {
        Self { value: bytes as f64 / 1024.0, idle: true, ..Self::default() }
    }

    /// Gives it the milliseconds that `work` takes.
    pub async fn time<T>(self, work: impl Future<Output = Result<T>>) -> Result<Self> {
        let started = Instant::now();
        work.await?;
        Ok(Self { value: started.elapsed().as_secs_f64() * 1e3, ..self })
    }
}

#[derive(Clone, Copy)]
pub enum Unit {
    Kibibytes,
    Milliseconds,
    Microseconds,
    RequestsPerSecond,
    ActivationsPerSecond,
    MebibytesPerSecond,
}

impl Unit {
    fn symbol(self) -> &'static str {
        match self {
            Self::Kibibytes => "KiB",
            Self::Milliseconds => "ms",
            Self::Microseconds => "µs",
            Self::RequestsPerSecond => "requests/s",
            Self::ActivationsPerSecond => "activations/s",
            Self::MebibytesPerSecond => "MiB/s",
        }
    }

    /// Turns a value into one of which less is better.
    fn cost(self, value: f64) -> f64 {
        match self {
            Self::Kibibytes | Self::Milliseconds | Self::Microseconds => value,
            Self::RequestsPerSecond | Self::ActivationsPerSecond | Self::MebibytesPerSecond => value.recip(),
        }
    }
}

/// The samples of one figure.
pub struct Comparison {
    case: Case,
    subject: String,
    unit: Unit,
    baseline_name: &'static str,
    /// How many times better than the baseline Hibernal must be.
    target: Option<f64>,
    pub hibernal: Vec<Sample>,
    pub baseline: Vec<Sample>,
    /// With no proxy at all.
    pub direct: Vec<Sample>,
}

impl Comparison {
    pub fn new(
        case: Case,
        subject: String,
        unit: Unit,
        baseline_name: &'static str,
        target: Option<f64>,
    ) -> Self {
        Self {
            case,
            subject,
            unit,
            baseline_name,
            target,
            hibernal: vec![],
            baseline: vec![],
            direct: vec![],
        }
    }

    fn summarise(self) -> Figure {
        let Self { case, subject, unit, target, .. } = self;
        let hibernal = Series::new("hibernal", self.hibernal, unit);
        let baseline = Series::new(self.baseline_name, self.baseline, unit);
        let direct = (!self.direct.is_empty()).then(|| Series::new("direct", self.direct, unit));
        let ratio = unit.cost(baseline.p50) / unit.cost(hibernal.p50);
        let steady = unit.cost(hibernal.p95) <= MAX_SPREAD * unit.cost(hibernal.p50);
        let met = target.map(|target| ratio >= target && steady);
        Figure { case, subject, unit: unit.symbol(), ratio, target, steady, met, hibernal, baseline, direct }
    }
}

#[derive(Serialize)]
struct Figure {
    case: Case,
    subject: String,
    unit: &'static str,
    /// Of the medians. Above 1, Hibernal is the better.
    ratio: f64,
    target: Option<f64>,
    steady: bool,
    met: Option<bool>,
    hibernal: Series,
    baseline: Series,
    #[serde(skip_serializing_if = "Option::is_none")]
    direct: Option<Series>,
}

impl Display for Figure {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(f, "{}: {} ({})", self.case, self.subject, self.unit)?;
        for series in [&self.hibernal, &self.baseline].into_iter().chain(&self.direct) {
            writeln!(f, "  {series}")?;
        }
        write!(f, "  ratio {:.2}x", self.ratio)?;
        if let Some((target, met)) = self.target.zip(self.met) {
            write!(f, ", target {target}x: {}", verdict(met))?;
        }
        if !self.steady {
            write!(f, " (p95 is over {MAX_SPREAD} times p50)")?;
        }
        writeln!(f)
    }
}

/// A figure that has no baseline.
#[derive(Serialize)]
pub struct Reading {
    case: Case,
    subject: String,
    value: f64,
    unit: &'static str,
    /// What the value must stay under.
    limit: Option<f64>,
    met: Option<bool>,
}

impl Reading {
    pub fn new(case: Case, subject: String, value: f64, unit: &'static str, limit: Option<f64>) -> Self {
        Self { case, subject, value, unit, limit, met: limit.map(|limit| value < limit) }
    }
}

impl Display for Reading {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}: {}\n  {:.2} {}", self.case, self.subject, self.value, self.unit)?;
        if let Some((limit, met)) = self.limit.zip(self.met) {
            write!(f, ", target under {limit}: {}", verdict(met))?;
        }
        writeln!(f)
    }
}

impl Display for Case {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.to_possible_value().ok_or(fmt::Error)?.get_name())
    }
}

fn verdict(met: bool) -> &'static str {
    if met { "met" } else { "MISSED" }
}

#[derive(Serialize)]
struct Series {
    name: &'static str,
    p50: f64,
    /// Counted from the best sample, so for a rate it is the low end.
    p95: f64,
    samples: Vec<Sample>,
}

impl Series {
    fn new(name: &'static str, samples: Vec<Sample>, unit: Unit) -> Self {
        let mut values: Vec<f64> = samples.iter().map(|sample| sample.value).collect();
        values.sort_by(|a, b| unit.cost(*a).total_cmp(&unit.cost(*b)));
        let count = values.len();
        let p50 = values[(count - 1) / 2].midpoint(values[count / 2]);
        Self { name, p50, p95: values[(count * 95).div_ceil(100) - 1], samples }
    }
}

impl Display for Series {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { name, p50, p95, samples } = self;
        write!(f, "{name:<8}  p50 {p50:>9.1}  p95 {p95:>9.1}  n {:>2}", samples.len())?;
        let mut tiers = BTreeMap::<&str, usize>::new();
        for tier in samples.iter().flat_map(|sample| &sample.tiers) {
            *tiers.entry(tier).or_default() += 1;
        }
        for (tier, count) in tiers {
            write!(f, "  {count} {tier}")?;
        }
        if let Some(bytes) = samples.iter().filter_map(|sample| sample.pool_bytes).max() {
            write!(f, "  pools up to {} MiB", bytes >> 20)?;
        }
        match samples.iter().filter(|sample| !sample.idle).count() {
            0 => Ok(()),
            busy => write!(f, "  ({busy} on a busy machine)"),
        }
    }
}

/// For people, each figure is printed when it is known. JSON and YAML come whole at the end.
#[derive(Serialize)]
pub struct Report {
    #[serde(skip)]
    output: Output,
    machine: Machine,
    figures: RefCell<Vec<Figure>>,
    readings: RefCell<Vec<Reading>>,
}

impl Report {
    pub fn new(output: Output) -> Self {
        Self {
            output,
            machine: Machine::describe(),
            figures: RefCell::default(),
            readings: RefCell::default(),
        }
    }

    pub fn add(&self, comparison: Comparison) -> Result<()> {
        self.record(&self.figures, comparison.summarise())
    }

    pub fn add_reading(&self, reading: Reading) -> Result<()> {
        self.record(&self.readings, reading)
    }

    fn record<T: Display>(&self, list: &RefCell<Vec<T>>, figure: T) -> Result<()> {
        if self.output == Output::Table {
            emit(format!("{figure}\n"))?;
        }
        list.borrow_mut().push(figure);
        Ok(())
    }

    pub fn finish(&self) -> Result<()> {
        emit(match self.output {
            Output::Json => serde_json::to_string_pretty(self)? + "\n",
            Output::Yaml => serde_saphyr::to_string(self)?,
            Output::Table => {
                let (figures, readings) = (self.figures.borrow(), self.readings.borrow());
                let verdicts = figures.iter().map(|it| it.met).chain(readings.iter().map(|it| it.met));
                let verdicts: Vec<bool> = verdicts.flatten().collect();
                let (met, all) = (verdicts.iter().filter(|met| **met).count(), verdicts.len());
                let Machine { cpu, cores, memory_bytes, kernel } = &self.machine;
                let gib = memory_bytes >> 30;
                format!("{met} of {all} targets met on {cores} cores ({cpu}), {gib} GiB, Linux {kernel}\n")
            }
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn figure(unit: Unit, hibernal: &[f64], baseline: &[f64]) -> Figure {
        let samples =
            |values: &[f64]| values.iter().map(|&value| Sample { value, ..Sample::default() }).collect();
        let empty = Comparison::new(Case::New, String::new(), unit, "stock", Some(2.0));
        Comparison { hibernal: samples(hibernal), baseline: samples(baseline), ..empty }.summarise()
    }

    #[test]
    fn percentiles_count_from_the_best_sample() {
        let values: Vec<f64> = (1..=20).map(f64::from).collect();
        let times = figure(Unit::Milliseconds, &values, &[7.0]);
        assert_eq!((times.hibernal.p50, times.hibernal.p95), (10.5, 19.0));
        assert_eq!((times.baseline.p50, times.baseline.p95), (7.0, 7.0));
        assert_eq!(figure(Unit::RequestsPerSecond, &values, &[7.0]).hibernal.p95, 2.0);
    }

    #[test]
    fn a_target_needs_the_ratio_and_a_steady_tail() {
        assert_eq!(figure(Unit::Milliseconds, &[1.0, 1.0, 2.0], &[2.0]).met, Some(true));
        assert_eq!(figure(Unit::Milliseconds, &[1.0, 1.0, 2.1], &[2.0]).met, Some(false));
        assert_eq!(figure(Unit::Milliseconds, &[1.1], &[2.0]).met, Some(false));
        assert_eq!(figure(Unit::MebibytesPerSecond, &[4.0], &[2.0]).met, Some(true));
        assert_eq!(figure(Unit::MebibytesPerSecond, &[1.0], &[2.0]).met, Some(false));
    }
}
