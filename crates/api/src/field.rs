//! Paths to fields, and the complaints made about them.

use std::collections::HashSet;
use std::fmt::Display;
use std::hash::Hash;
use std::ops::RangeInclusive;

/// What is wrong with one field, and the likely fix.
#[derive(Debug, thiserror::Error)]
#[error("{path}: {problem}")]
pub(crate) struct Violation {
    path: String,
    problem: String,
}

pub(crate) type Checked<T = ()> = Result<T, Violation>;

/// A path such as `actor_template.containers[0].image`.
#[derive(Debug, Clone, Default)]
pub(crate) struct Field(String);

impl Field {
    pub fn root(name: &str) -> Self {
        Self(name.to_owned())
    }

    pub fn child(&self, name: &str) -> Self {
        let dot = if self.0.is_empty() || name.is_empty() { "" } else { "." };
        Self(format!("{}{dot}{name}", self.0))
    }

    pub fn index(&self, index: impl Display) -> Self {
        Self(format!("{}[{index}]", self.0))
    }

    pub fn violation(&self, problem: impl Display) -> Violation {
        let path = if self.0.is_empty() { "top level" } else { &self.0 };
        Violation { path: path.to_owned(), problem: problem.to_string() }
    }

    pub fn ensure(&self, holds: bool, problem: impl Display) -> Checked {
        if holds { Ok(()) } else { Err(self.violation(problem)) }
    }

    pub fn parsed<T>(&self, result: Result<T, impl Display>) -> Checked<T> {
        result.map_err(|error| self.violation(error))
    }

    pub fn required<T>(&self, value: Option<T>) -> Checked<T> {
        value.ok_or_else(|| self.violation("is required; set it"))
    }

    pub fn within(&self, value: impl Into<i64>, range: RangeInclusive<i64>) -> Checked {
        let (value, min, max) = (value.into(), range.start(), range.end());
        self.ensure(range.contains(&value), format_args!("is {value}; use a number from {min} to {max}"))
    }

    pub fn at_most(&self, text: &str, max: usize) -> Checked {
        self.ensure(text.len() <= max, format_args!("is {} bytes long; use at most {max}", text.len()))
    }

    /// Required text of at most `max` bytes.
    pub fn text(&self, text: &str, max: usize) -> Checked {
        self.required((!text.is_empty()).then_some(()))?;
        self.at_most(text, max)
    }

    pub fn count(&self, count: usize, range: RangeInclusive<usize>) -> Checked {
        let (min, max) = (range.start(), range.end());
        self.ensure(range.contains(&count), format_args!("has {count} entries; give {min} to {max}"))
    }

    /// Checks the length of a list, then each item.
    pub fn each<'a, T>(
        &self,
        items: &'a [T],
        range: RangeInclusive<usize>,
        mut check: impl FnMut(&Field, &'a T) -> Checked,
    ) -> Checked {
        self.count(items.len(), range)?;
        items.iter().enumerate().try_for_each(|(index, item)| check(&self.index(index), item))
    }

    /// No two items of this list may have the same value in their field `key`, or in themselves if that is empty.
    pub fn distinct<K: Eq + Hash>(&self, key: &str, values: impl IntoIterator<Item = K>) -> Checked {
        let mut seen = HashSet::new();
        match values.into_iter().position(|value| !seen.insert(value)) {
            Some(index) => {
                Err(self.index(index).child(key).violation("repeats an earlier entry; change or remove one"))
            }
            None => Ok(()),
        }
    }

    pub fn exactly_one(&self, choices: &[(&str, bool)]) -> Checked {
        let set = choices.iter().filter(|(_, set)| *set).count();
        let names: Vec<_> = choices.iter().map(|(name, _)| *name).collect();
        self.ensure(
            set == 1,
            format_args!("set exactly one of {} (an empty one is written {{}})", names.join(", ")),
        )
    }

    /// For a field that is in the API but that nothing honours.
    pub fn unsupported_if(&self, used: bool, fix: &str) -> Checked {
        self.ensure(!used, format_args!("not supported yet; {fix}"))
    }
}
