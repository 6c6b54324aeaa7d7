//! The likely fix for a word that is not one of a known few.

const MIN_SIMILARITY: f64 = 0.8;

/// "did you mean X?" if a choice is close to `word` or contains it, else the list of choices.
pub(crate) fn suggest<S: AsRef<str>>(word: &str, choices: impl IntoIterator<Item = S>) -> String {
    let choices: Vec<String> = choices.into_iter().map(|choice| choice.as_ref().to_owned()).collect();
    let word = word.chars().take(64).collect::<String>().to_lowercase();
    let closeness = |choice: &str| {
        let choice = choice.to_lowercase();
        let contained = word.len() > 2 && choice.contains(&word);
        strsim::jaro_winkler(&word, &choice) + f64::from(u8::from(contained))
    };
    let best = choices.iter().map(|choice| (closeness(choice), choice)).max_by(|a, b| a.0.total_cmp(&b.0));
    match best {
        Some((score, choice)) if score >= MIN_SIMILARITY => format!("did you mean {choice}?"),
        Some(_) => format!("use one of {}", choices.join(", ")),
        None => "remove it".to_owned(),
    }
}
