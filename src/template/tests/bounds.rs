use super::{assert_fails, assert_renders};

const STEPS: &str = "more than 200000 steps";
const WORK: &str = "more than 16 MiB";
const SIZE: &str = "more than 1 MiB";

/// Replaces `$x` by `step` a hundred times, then prints it.
fn growing(start: &str, step: &str) -> String {
    format!("{{{{ $x := {start} }}}}{{{{ range 100 }}}}{{{{ $x = {step} }}}}{{{{ end }}}}{{{{ $x }}}}")
}

fn else_chain(length: usize) -> String {
    let chain = "{{ else if 0 }}".repeat(length);
    ["{{ if 0 }}", &chain, "{{ else }}1{{ end }}"].concat()
}

#[test]
fn deep_templates_are_refused() {
    let parentheses = format!("{{{{ {}1{} }}}}", "(".repeat(50_000), ")".repeat(50_000));
    assert_fails(&[
        (&else_chain(400), "`else` branches are open"),
        (&else_chain(15_000), "`else` branches are open"),
        (&"{{ if 1 }}".repeat(20_000), "`else` branches are open"),
        (&parentheses, "nesting depth"),
        ("{{ define `a` }}{{ template `a` }}{{ end }}{{ template `a` }}", "400 deep"),
        ("{{ define `a` }}{{ include `a` 1 }}{{ end }}{{ include `a` 1 }}", "400 deep"),
        (&growing("1", "list $x"), "64 deep"),
        (&growing("1", "dict `a` $x"), "64 deep"),
        (&"- ".repeat(100_000), "64 deep"),
        ("{{ repeat 100 `{a: ` | fromYaml }}", "`fromYaml`"),
        ("{{ repeat 100000 `[` | fromJson }}", "not JSON"),
    ]);
}

#[test]
fn the_stack_of_the_caller_does_not_matter() {
    let small = std::thread::Builder::new().stack_size(64 << 10);
    let deepest = || assert_renders(&[(&else_chain(198), "1")]);
    small.spawn(deepest).unwrap().join().unwrap();
}

#[test]
fn to_yaml_of_its_own_output_builds_nothing_deep() {
    let steps = " | toYaml".repeat(100);
    let source = format!("{{{{ $x := `a` }}}}{{{{ range 1000 }}}}{{{{ $x = $x{steps} }}}}{{{{ end }}}}k: {{{{ $x }}}}");
    assert_renders(&[(&source, r#"{"k":"a"}"#)]);
}

#[test]
fn long_running_templates_are_stopped() {
    let define = |n: usize| {
        let call = format!("{{{{ template `t{}` }}}}", n + 1);
        format!("{{{{ define `t{n}` }}}}{call}{call}{{{{ end }}}}")
    };
    let doubling = (0..60).map(define).collect::<String>();
    assert_fails(&[
        (&(doubling + "{{ define `t60` }}{{ end }}{{ template `t0` }}"), STEPS),
        ("{{ range 9223372036854775807 }}{{ end }}", STEPS),
        ("{{ range 999999 }}{{ $_ := printf `%d` . }}{{ end }}", STEPS),
        ("{{ range 999999 }}{{ $_ := dateInZone `` 0 `Europe/Berlin` }}{{ end }}", STEPS),
        ("{{ until 50000 | uniq }}", WORK),
        ("{{ $s := repeat 999999 `a` }}{{ range 999 }}{{ $_ := sha256sum $s }}{{ end }}", WORK),
        ("{{ $s := repeat 999999 `a` }}{{ range 999 }}{{ $_ := title $s }}{{ end }}", WORK),
        ("{{ range 99999 }}{{ $_ := fromYaml `a` }}{{ end }}", WORK),
    ]);
}

#[test]
fn growing_values_are_stopped_before_they_are_built() {
    let shared = "{{ $x := 1 }}{{ range 60 }}{{ $x = dict `a` $x `b` $x }}{{ end }}";
    assert_fails(&[
        (&growing("`a`", "print $x $x"), WORK),
        (&growing("`a`", "printf `%[1]s%[1]s%[1]s` $x"), WORK),
        (&growing("`\"`", "quote $x"), WORK),
        (&growing("`aa`", "replace `a` $x $x"), WORK),
        (&growing("list 1", "concat $x $x"), WORK),
        (&growing("1", "list $x $x"), "64 deep"),
        (&[shared, "{{ $x }}"].concat(), WORK),
        (&[shared, "{{ toJson $x }}"].concat(), WORK),
        (&[shared, "{{ toYaml $x }}"].concat(), SIZE),
        (&[shared, "{{ deepEqual $x $x }}"].concat(), WORK),
        (&[shared, "{{ merge $x $x }}"].concat(), WORK),
        ("{{ printf (repeat 9999 `%[1]s`) (repeat 999999 `a`) }}", WORK),
        ("{{ printf `%999999999d` 1 }}", "at most 256"),
        ("{{ printf `%*d` 999999999 1 }}", "at most 256"),
        ("{{ repeat 9223372036854775807 `ab` }}", WORK),
        ("{{ indent 9223372036854775807 `a` }}", WORK),
        ("{{ until 9223372036854775807 }}", WORK),
        ("{{ splitList `` (repeat 5000000 `a`) }}", WORK),
        ("{{ join (repeat 999999 `a`) (until 9999) }}", WORK),
    ]);
}

#[test]
fn costly_patterns_are_refused() {
    assert_fails(&[
        ("{{ regexMatch `(a{999}){999}` `a` }}", "too complex"),
        ("{{ regexMatch (repeat 2000 `a`) `a` }}", "longer than 1024 bytes"),
        (r"{{ regexMatch (print `(?i)` (repeat 99 `\p{Any}`)) `a` }}", WORK),
        ("{{ regexMatch `[ab]*a[ab]{200}c` (repeat 500000 `ab`) }}", WORK),
        ("{{ regexFindAll `[a-z]*X|a` (repeat 50000 `a`) -1 }}", WORK),
        ("{{ regexReplaceAll `a+` (repeat 9999 `a`) (repeat 9999 `$0`) }}", WORK),
        ("{{ range 9999 }}{{ $_ := regexMatch (print .) `` }}{{ end }}", WORK),
    ]);
}

#[test]
fn sources_and_documents_have_a_size_limit() {
    let level = |n: usize| format!("a{}: &a{0} [*a{n}, *a{n}, *a{n}, *a{n}]\n", n + 1);
    let alias_expansion = "a0: &a0 x\n".to_owned() + &(0..20).map(level).collect::<String>();
    assert_fails(&[
        (&"#".repeat((256 << 10) + 1), "larger than 256 KiB"),
        ("{{ range 2000 }}# {{ repeat 999 `a` }}\n{{ end }}", SIZE),
        ("a: &a {{ repeat 600000 `a` }}\nb: *a", SIZE),
        (&alias_expansion, SIZE),
    ]);
}

#[test]
fn large_ordinary_templates_render() {
    let entries = "- {name: {{ .name | quote }}, value: a}\n".repeat(6000);
    let expected = format!("[{}]", [r#"{"name":"shop","value":"a"}"#; 6000].join(","));
    assert_renders(&[
        (&entries, &expected),
        ("{{ repeat 1000000 `a` }}", &format!("\"{}\"", "a".repeat(1_000_000))),
        (r"{{ regexReplaceAll `\s+` (repeat 2000 `word `) `-` | len }}", "10000"),
    ]);
}
