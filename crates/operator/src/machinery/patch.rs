//! JSON merge patches.

use serde_json::{Map, Value};

/// What turns `old` into `new`, if they differ. Null, an empty object and an absent field are alike.
pub fn between(old: &Value, new: &Value) -> Option<Value> {
    let Some(fields) = new.as_object() else { return (old != new).then(|| new.clone()) };
    let removed = old.as_object().into_iter().flat_map(Map::keys).filter(|key| !fields.contains_key(*key));
    let changed = |key: &String| Some((key.clone(), between(&old[key], &new[key])?));
    let patch: Map<_, _> = fields.keys().chain(removed).filter_map(changed).collect();
    (!patch.is_empty()).then_some(patch.into())
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_patch_has_only_what_changes() {
        let old = json!({"same": 1, "gone": 2, "inner": {"same": 3, "gone": 4}, "list": [1, 2]});
        let new = json!({"same": 1, "inner": {"same": 3, "new": 5}, "list": [1], "empty": {}, "null": null});
        let patch = json!({"gone": null, "inner": {"gone": null, "new": 5}, "list": [1]});
        assert_eq!(between(&old, &new), Some(patch));
        assert_eq!(between(&new, &new), None);
    }
}
