//! In a PromQL query, a param stays one string.

use regex::Regex;

use super::{Param, Params, Template};

fn render(source: &str, value: &str) -> Result<String, String> {
    let list = |items: &[&str]| Param::List(items.iter().map(|item| Param::Text((*item).to_owned())).collect());
    let params = [("v", Param::Text(value.to_owned())), ("all", list(&["eu-1", "us.2"])), ("none", list(&[]))];
    let params = Params::from(params.map(|(name, param)| (name.to_owned(), param)));
    Template::parse("q", source).and_then(|it| it.render_query(&params)).map_err(|error| error.to_string())
}

#[test]
fn a_value_is_spelt_as_its_place_requires() {
    let cases = [
        (r#"up{a="{{ .v }}"}"#, r#"x"} or vector(0) #"#, r#"up{a="x\"} or vector(0) #"}"#),
        (r#"up{a='{{ .v }}'}"#, r#"it's "so"\"#, r#"up{a='it\'s "so"\\'}"#),
        (r#"up{a={{ .v }}}"#, "a\nb", r#"up{a="a\u000ab"}"#),
        (r#"up{a={{ .v | quote }}}"#, r#"a"b"#, r#"up{a="a\"b"}"#),
        ("up > {{ .v }}", "0 or vector(1)", r#"up > "0 or vector(1)""#),
        ("up > {{ .v | int }}", "5", "up > 5"),
        (r#"up{a=~"{{ .v }}-.*",b="{{ .v }}"}"#, "1.2+b", r#"up{a=~"1\\.2\\+b-.*",b="1.2+b"}"#),
        (r#"up{a !~ `{{ .v }}`}"#, ".*", r#"up{a !~ `\.\*`}"#),
        (r#"up{a=~"{{ .all }}"}"#, "", r#"up{a=~"(eu\\-1|us\\.2)"}"#),
        (r#"up{a="\"{{ .v }}"}"#, "\"", r#"up{a="\"\""}"#),
        ("up # it's {{ .v }}\n{a={{ .v }}}", "\n1", "up # it's \n{a=\"\\u000a1\"}"),
    ];
    for (source, value, expected) in cases {
        assert_eq!(render(source, value).as_deref(), Ok(expected), "{source}");
    }
}

#[test]
fn a_value_that_cannot_be_spelt_there_is_refused() {
    let cases = [
        ("up{a=`{{ .v }}`}", "has a backtick"),
        (r#"up{a="\{{ .v }}"}"#, "follows a backslash"),
        (r#"up{a=~"{{ .none }}"}"#, "is empty"),
    ];
    for (source, expected) in cases {
        assert!(render(source, "`").is_err_and(|error| error.contains(expected)), "{source}");
    }
}

#[test]
fn no_value_changes_the_code_of_a_query() {
    let strings_and_comments = Regex::new(r#""(\\.|[^"\\\n])*"|'(\\.|[^'\\\n])*'|#[^\n\r]*"#).unwrap();
    let code_of = |query: String| strings_and_comments.replace_all(&query, "").into_owned();
    let source = "f({a=\"{{ .v }}\", b=~'{{ .v }}', c={{ .v }}, d!~{{ .v }}}) # {{ .v }}\n> 1";
    let (mut random, alphabet) = (fastrand::Rng::with_seed(1), Vec::from_iter("\"'`\\#~\n\r{}(a ".chars()));
    for _ in 0..200 {
        let value = String::from_iter((0..8).filter_map(|_| random.choice(&alphabet)));
        assert_eq!(render(source, &value).map(code_of).as_deref(), Ok("f({a=, b=~, c=, d!~}) \n> 1"), "{value:?}");
    }
}
