//! Schemas for the Kubernetes types that several kinds use.

use schemars::{Schema, SchemaGenerator, json_schema};

pub fn conditions(_: &mut SchemaGenerator) -> Schema {
    json_schema!({
        "type": "array",
        "x-kubernetes-list-type": "map",
        "x-kubernetes-list-map-keys": ["type"],
        "items": {
            "type": "object",
            "required": ["type", "status", "reason", "message", "lastTransitionTime"],
            "properties": {
                "type": {"type": "string"},
                "status": {"type": "string", "enum": ["True", "False", "Unknown"]},
                "reason": {"type": "string", "description": "One word, for programs."},
                "message": {"type": "string", "description": "The details, for people."},
                "lastTransitionTime": {
                    "type": "string", "format": "date-time", "description": "When `status` last changed.",
                },
                "observedGeneration": {"type": "integer", "format": "int64"},
            },
        },
    })
}

pub fn label_selector(_: &mut SchemaGenerator) -> Schema {
    json_schema!({
        "type": "object",
        "x-kubernetes-map-type": "atomic",
        "properties": {
            "matchLabels": {"type": "object", "additionalProperties": {"type": "string"}},
            "matchExpressions": {
                "type": "array",
                "maxItems": 64,
                "items": {
                    "type": "object",
                    "required": ["key", "operator"],
                    "properties": {
                        "key": {"type": "string"},
                        "operator": {"type": "string", "enum": ["In", "NotIn", "Exists", "DoesNotExist"]},
                        "values": {"type": "array", "items": {"type": "string"}},
                    },
                    "x-kubernetes-validations": [{
                        "rule": "(self.operator in ['In', 'NotIn']) == (has(self.values) && size(self.values) > 0)",
                        "message": "give values with In and NotIn, and none with Exists and DoesNotExist",
                    }],
                },
            },
        },
    })
}

/// A bounded list of namespaces: each costs a watch, and so a connection, on each worker.
pub fn namespaces(_: &mut SchemaGenerator) -> Schema {
    json_schema!({
        "type": "array",
        "maxItems": 256,
        "x-kubernetes-list-type": "set",
        "items": {"type": "string", "maxLength": 63, "pattern": "^[a-z0-9]([-a-z0-9]*[a-z0-9])?$"},
    })
}

pub fn time_zone(_: &mut SchemaGenerator) -> Schema {
    json_schema!({
        "x-kubernetes-int-or-string": true,
        "x-kubernetes-validations": [{
            "rule": "type(self) != int || (self >= -12 && self <= 14)",
            "message": "give a zone such as Europe/Berlin, or whole hours from UTC between -12 and 14",
        }],
    })
}

/// A copy of a value that was validated in its original object. Repeating its validation rules would cost too much.
pub fn copy(_: &mut SchemaGenerator) -> Schema {
    json_schema!({"type": "object", "x-kubernetes-preserve-unknown-fields": true})
}

pub fn copies(generator: &mut SchemaGenerator) -> Schema {
    json_schema!({"type": "array", "items": copy(generator)})
}

pub fn authors(_: &mut SchemaGenerator) -> Schema {
    json_schema!({
        "type": "array",
        "maxItems": 128,
        "x-kubernetes-list-type": "set",
        "items": {"type": "string", "minLength": 1, "maxLength": 253},
    })
}

/// The validation rule that names can be added to `authors`, but not removed.
pub const AUTHORS_ONLY_GROW: &str =
    "!has(oldSelf.authors) || oldSelf.authors.all(name, has(self.authors) && name in self.authors)";

pub fn quantity(_: &mut SchemaGenerator) -> Schema {
    json_schema!({
        "x-kubernetes-int-or-string": true,
        "pattern": "^([0-9]+([.][0-9]*)?|[.][0-9]+)([KMGTPE]i|[numkMGTPE]|[eE][-+]?[0-9]+)?$",
        "minimum": 0,
    })
}

/// One or more amounts with their units, as Go writes a duration, and days too.
const AMOUNTS: &str = "(0|(([0-9]+([.][0-9]*)?|[.][0-9]+)(ns|us|µs|ms|s|m|h)|[0-9]+d)+)";

pub fn duration(_: &mut SchemaGenerator) -> Schema {
    matching(&format!("^{AMOUNTS}$"), "write a duration such as 90s, 1h30m or 2d")
}

pub fn offset(_: &mut SchemaGenerator) -> Schema {
    matching(
        &format!("^([-+]?{AMOUNTS}(,([01]?[0-9]|2[0-3]):[0-5][0-9])?)?$"),
        "write a duration, and if you like a time of day after a comma: 2h, -1d or -24h,10:00",
    )
}

/// A string that matches `pattern`. It is checked by a rule, since the error for a schema's `pattern` would show the
/// regular expression rather than the fix.
fn matching(pattern: &str, fix: &str) -> Schema {
    json_schema!({
        "type": "string",
        "maxLength": 40,
        "x-kubernetes-validations": [{"rule": format!("self.matches('{pattern}')"), "message": fix}],
    })
}
