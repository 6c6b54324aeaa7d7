//! Splitting a command into words as Python's `shlex.split` does, since that is what the legacy API's callers
//! quote for. The `shlex` crate reads comments, and unescapes more.

pub fn split(command: &str) -> Result<Vec<String>, &'static str> {
    let (mut words, mut word, mut quote) = (Vec::new(), None::<String>, None);
    let mut letters = command.chars();
    while let Some(letter) = letters.next() {
        if quote.is_none() && matches!(letter, ' ' | '\t' | '\r' | '\n') {
            words.extend(word.take());
            continue;
        }
        let word = word.get_or_insert_default();
        match (quote, letter) {
            (None, '\'' | '"') => quote = Some(letter),
            (Some(opening), _) if letter == opening => quote = None,
            (None, '\\') => word.push(letters.next().ok_or("the command ends in a backslash")?),
            (Some('"'), '\\') if letters.as_str().starts_with(['"', '\\']) => word.extend(letters.next()),
            _ => word.push(letter),
        }
    }
    words.extend(word);
    if quote.is_some() { Err("the command has an unclosed quote") } else { Ok(words) }
}
