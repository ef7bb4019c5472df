//! The fuzz target. Any text as a param must arrive byte for byte, and any text as a template must give a document or
//! an error.

use serde_json::{Value as Json, json};

use super::{Param, Params, Template};

const POSITIONS: &str = r#"
{{- define "pair" }}inner: {{ . }}{{ end -}}
{{- $quoted := quote .x -}}
plain: {{ .x }}
double: "{{ .x }}"
single: '{{ .x }}'
within: a{{ .x }}1 {{ .x }}
quoted: {{ .x | quote }}
squoted: {{ squote .x }}
variable: {{ $quoted }}
json: {{ toJson .x }}
yaml: {{ toYaml .x }}
printf: {{ printf "%s" .x }}
default: {{ .nothing | default .x }}
flow: [{{ .x }}, {k: {{ .x }}}]
key:
  {{ .x }}: 1
literal: |-
  {{ .x }}
folded: >-
  {{ .x }}
indented: |-
{{ .x | indent 2 }}
nindented: |-
  {{- .x | nindent 4 }}
list: {{ .list }}
spliced:
  - first
  {{- toYaml .list | nindent 2 }}
map:
  {{- dict .x .list | toYaml | nindent 2 }}
included:
  {{- include "pair" .x | nindent 2 }}
reread: {{ include "pair" .x | fromYaml }}
roundTrip: {{ toJson .list | toString | fromJson }}
yamlRoundTrip: {{ toYaml .list | toString | fromYaml }}
# {{ .x }}
last: end
"#;

fn expected(x: &str) -> Json {
    json!({
        "plain": x, "double": x, "single": x, "within": format!("a{x}1 {x}"),
        "quoted": x, "squoted": x, "variable": x, "json": x, "yaml": x, "printf": x, "default": x,
        "flow": [x, {"k": x}], "key": {x: 1},
        "literal": x, "folded": x, "indented": x, "nindented": x,
        "list": [x], "spliced": ["first", x], "map": {x: [x]},
        "included": {"inner": x}, "reread": {"inner": x}, "roundTrip": [x], "yamlRoundTrip": [x],
        "last": "end",
    })
}

/// An input is a template, or a NUL and then a param.
pub fn seeds() -> Vec<Vec<u8>> {
    let others = [
        "\0a: \"b\"\n---\n- 'c' # {{ .x }}",
        "a: &b {{ range $i, $v := .list }}{{ if eq $i 0 }}{{ $v | upper | trunc 3 }}{{ else }}x{{ end }}{{ end }}\nc: \
         *b",
        r#"[{{ .time | date "2006-01-02" }}, {{ .time.Format "Jan 2" }}, {{ add 1 (mul 2 3) | div 4 | mod 5 }}]"#,
        r#"a: {{ regexReplaceAll "(a+)" .x "${1}" }} {{ semverCompare "^1.2" "1.3.0" }} {{ b64enc .x | b64dec }}"#,
        r#"{{ with splitList "," .x }}{{ printf "%5.2s %d %q" (first .) (len .) (substr 0 2 (last .)) }}{{ end }}"#,
    ];
    [POSITIONS].into_iter().chain(others).map(Vec::from).collect()
}

pub fn check(input: &[u8]) {
    let text = String::from_utf8_lossy(input);
    match text.strip_prefix('\0') {
        Some(param) => assert_param_arrives_unchanged(param),
        None => {
            let rendered = unparsed_template(&text).render(&params("a: \"b\",\n- 'é'"));
            assert!(!rendered.is_err_and(|error| error.to_string().contains("report this as a bug")));
        }
    }
}

pub(super) fn assert_param_arrives_unchanged(x: &str) {
    assert_eq!(unparsed_template(POSITIONS).render(&params(x)), Ok(expected(x)), "{x:?}");
}

/// Skips [`Template::parse`], since rendering parses the source anyway.
fn unparsed_template(source: &str) -> Template {
    Template { name: "deploy".into(), source: source.into() }
}

fn params(x: &str) -> Params {
    let (text, time) = (Param::Text(x.to_owned()), Param::Time(jiff::Zoned::default()));
    [("x", text.clone()), ("list", Param::List(vec![text])), ("time", time)].map(|(name, it)| (name.into(), it)).into()
}
