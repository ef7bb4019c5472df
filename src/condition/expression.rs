//! The part of CEL that a condition may use, and how it is made from the `cel` crate's tree.

use cel::common::ast::{CallExpr, ComprehensionExpr, Expr, IdedExpr, LiteralValue, operators};
use cel::parser::{ParseErrors, Parser};
use strum::VariantNames;

use crate::api::names::{abridge, suggestion_or};
use crate::api::pattern::Pattern;

/// The compiled size of all the patterns in one condition. A calendar may have 80 conditions.
const MAX_PATTERN_BYTES: usize = 160 << 10;

/// In a debug build, the parser takes about 200 KiB for each level of nesting.
const PARSER_STACK_BYTES: usize = 8 << 20;

#[derive(Debug)]
pub enum Expression {
    Boolean(bool),
    Integer(i64),
    Double(f64),
    Text(String),
    List(Vec<Self>),
    Params,
    Results,
    /// The variable of the enclosing `exists` or `all`.
    Item,
    /// `a.key` or `a[key]`.
    Member {
        of: Box<Self>,
        key: Box<Self>,
    },
    Has {
        of: Box<Self>,
        key: String,
    },
    Not(Box<Self>),
    Negate(Box<Self>),
    Logic(Quantifier, Box<[Self; 2]>),
    /// `a ? b : c`.
    Choice(Box<[Self; 3]>),
    In(Box<[Self; 2]>),
    Compare(Comparison, Box<[Self; 2]>),
    Calculate(Arithmetic, Box<[Self; 2]>),
    Call(Function, Box<Self>),
    Search(Search, Box<[Self; 2]>),
    Matches(Box<Self>, Pattern),
    Loop {
        quantifier: Quantifier,
        over: Box<Self>,
        test: Box<Self>,
    },
}

/// `Any` is `||` and `exists`. `All` is `&&` and `all`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Quantifier {
    Any,
    All,
}

#[derive(Clone, Copy, Debug, PartialEq, strum::Display, strum::EnumString)]
pub enum Comparison {
    #[strum(serialize = "==")]
    Equal,
    #[strum(serialize = "!=")]
    NotEqual,
    #[strum(serialize = "<")]
    Less,
    #[strum(serialize = "<=")]
    LessOrEqual,
    #[strum(serialize = ">")]
    Greater,
    #[strum(serialize = ">=")]
    GreaterOrEqual,
}

#[derive(Clone, Copy, Debug, PartialEq, strum::Display, strum::EnumString)]
pub enum Arithmetic {
    #[strum(serialize = "+")]
    Add,
    #[strum(serialize = "-")]
    Subtract,
    #[strum(serialize = "*")]
    Multiply,
    #[strum(serialize = "/")]
    Divide,
    #[strum(serialize = "%")]
    Remainder,
}

/// The functions of one value.
#[derive(Clone, Copy, Debug, strum::Display, strum::EnumString, VariantNames)]
#[strum(serialize_all = "camelCase")]
pub enum Function {
    Size,
    Int,
    Double,
    String,
    Trim,
    LowerAscii,
}

/// The functions that look for one string in another.
#[derive(Clone, Copy, Debug, strum::Display, strum::EnumString, VariantNames)]
#[strum(serialize_all = "camelCase")]
pub enum Search {
    Contains,
    StartsWith,
    EndsWith,
}

impl Expression {
    /// `text` must have passed the prescan.
    pub fn parse(text: &str) -> Result<Self, String> {
        let tree = parse_on_a_large_stack(text).map_err(|failure| {
            match failure.errors.first().map_or("the parser failed", |error| &error.msg) {
                message if message.contains("has()") => {
                    r#"has() takes a field, as in has(params.x); for a name in brackets, write "x" in params"#
                        .to_owned()
                }
                message => format!("it is not valid CEL: {}", abridge(message, 80).replace(char::is_control, " ")),
            }
        })?;
        Converter { item_name: None, pattern_bytes_left: MAX_PATTERN_BYTES }.convert(&tree)
    }

    /// How a param or a result is written, such as `results["unit-tests"].report`. `None` for anything else.
    pub fn path(&self) -> Option<String> {
        match self {
            Self::Params => Some("params".to_owned()),
            Self::Results => Some("results".to_owned()),
            Self::Member { of, key } => match key.as_text()? {
                key if key.chars().all(|c| c.is_ascii_alphanumeric() || c == '_') => {
                    Some(format!("{}.{}", of.path()?, abridge(key, 63)))
                }
                key => Some(format!("{}[{:?}]", of.path()?, abridge(key, 63))),
            },
            _ => None,
        }
    }

    pub fn as_text(&self) -> Option<&str> {
        if let Self::Text(text) = self { Some(text) } else { None }
    }
}

/// A thread of its own makes the parser independent of how much stack the caller has left.
fn parse_on_a_large_stack(text: &str) -> Result<IdedExpr, ParseErrors> {
    let parse = || Parser::new().parse(text);
    std::thread::scope(|scope| {
        match std::thread::Builder::new().stack_size(PARSER_STACK_BYTES).spawn_scoped(scope, parse) {
            Ok(thread) => thread.join().unwrap_or(Err(ParseErrors { errors: Vec::new() })),
            // A lack of threads says nothing about the condition.
            Err(_) => parse(),
        }
    })
}

type Converted = Result<Expression, String>;

struct Converter<'a> {
    /// The variable of the enclosing `exists` or `all`.
    item_name: Option<&'a str>,
    pattern_bytes_left: usize,
}

impl<'a> Converter<'a> {
    fn convert(&mut self, tree: &'a IdedExpr) -> Converted {
        match &tree.expr {
            Expr::Literal(value) => literal(value),
            Expr::Ident(name) => self.variable(name),
            Expr::List(list) => {
                list.elements.iter().map(|item| self.convert(item)).collect::<Result<_, _>>().map(Expression::List)
            }
            Expr::Select(select) => {
                let (of, key) = (self.boxed(&select.operand)?, select.field.clone());
                if select.test {
                    return Ok(Expression::Has { of, key });
                }
                Ok(Expression::Member { of, key: Box::new(Expression::Text(key)) })
            }
            Expr::Call(call) if call.func_name.contains(|c: char| !c.is_ascii_alphanumeric() && c != '_') => {
                self.operator(call)
            }
            Expr::Call(call) => self.function(call),
            Expr::Comprehension(comprehension) => self.comprehension(comprehension),
            Expr::Map(_) | Expr::Struct(_) | Expr::Unspecified => Err("maps cannot be written here: use a list".into()),
        }
    }

    fn boxed(&mut self, tree: &'a IdedExpr) -> Result<Box<Expression>, String> {
        self.convert(tree).map(Box::new)
    }

    fn pair(&mut self, left: &'a IdedExpr, right: &'a IdedExpr) -> Result<Box<[Expression; 2]>, String> {
        Ok(Box::new([self.convert(left)?, self.convert(right)?]))
    }

    fn variable(&self, name: &str) -> Converted {
        match name {
            _ if self.item_name == Some(name) => Ok(Expression::Item),
            "params" => Ok(Expression::Params),
            "results" => Ok(Expression::Results),
            "_outcome" => Err("there is no variable _outcome: in a finally stage, write params._outcome".to_owned()),
            _ => {
                let name = abridge(name, 63);
                let hint = suggestion_or(
                    &name,
                    ["params", "results", "true", "false"],
                    ": start with params or results, or quote it if it is text",
                );
                Err(format!("there is no variable {name}{hint}"))
            }
        }
    }

    fn operator(&mut self, call: &'a CallExpr) -> Converted {
        match (call.func_name.as_str(), call.args.as_slice()) {
            (operators::LOGICAL_NOT, [operand]) => self.boxed(operand).map(Expression::Not),
            (operators::NEGATE, [operand]) => self.boxed(operand).map(Expression::Negate),
            (operators::INDEX, [of, key]) => Ok(Expression::Member { of: self.boxed(of)?, key: self.boxed(key)? }),
            (name, [left, right]) => binary(name, self.pair(left, right)?),
            (operators::CONDITIONAL, [test, then, otherwise]) => {
                Ok(Expression::Choice(Box::new([self.convert(test)?, self.convert(then)?, self.convert(otherwise)?])))
            }
            (name, _) => Err(format!("the operator {name} is not supported")),
        }
    }

    /// `a.f(b)` and `f(a, b)` are the same.
    fn function(&mut self, call: &'a CallExpr) -> Converted {
        let name = call.func_name.as_str();
        let arguments: Vec<_> = call.target.as_deref().into_iter().chain(&call.args).collect();
        match (name.parse(), name.parse(), arguments.as_slice()) {
            (Ok(function), _, [value]) => Ok(Expression::Call(function, self.boxed(value)?)),
            (_, Ok(search), [text, part]) => Ok(Expression::Search(search, self.pair(text, part)?)),
            (_, _, [text, pattern]) if name == "matches" => {
                Ok(Expression::Matches(self.boxed(text)?, self.pattern(pattern)?))
            }
            _ => Err(bad_call_message(name)),
        }
    }

    fn pattern(&mut self, tree: &IdedExpr) -> Result<Pattern, String> {
        let Expr::Literal(LiteralValue::String(source)) = &tree.expr else {
            return Err("the pattern of matches() must be written out in quotes".to_owned());
        };
        Pattern::compile(source.inner(), &mut self.pattern_bytes_left)
            .map_err(|problem| format!("the pattern of matches() {problem}"))
    }

    /// The parser has expanded `exists` to a loop whose step is `so_far || test`, and `all` to one with `&&`.
    fn comprehension(&mut self, comprehension: &'a ComprehensionExpr) -> Converted {
        let step = match &comprehension.loop_step.expr {
            Expr::Call(step) => quantifier(&step.func_name).zip(step.args.last()),
            _ => None,
        };
        let (quantifier, test) = step.ok_or("map, filter and exists_one are not supported: use exists or all")?;
        let over = self.boxed(&comprehension.iter_range)?;
        if self.item_name.replace(&comprehension.iter_var).is_some() {
            return Err("exists and all cannot be nested: use `in` for the inner one".to_owned());
        }
        let test = self.boxed(test)?;
        self.item_name = None;
        Ok(Expression::Loop { quantifier, over, test })
    }
}

fn literal(value: &LiteralValue) -> Converted {
    match value {
        LiteralValue::Boolean(value) => Ok(Expression::Boolean(*value.inner())),
        LiteralValue::Int(value) => Ok(Expression::Integer(*value.inner())),
        LiteralValue::Double(value) => Ok(Expression::Double(*value.inner())),
        LiteralValue::String(value) => Ok(Expression::Text(value.inner().to_owned())),
        LiteralValue::Null => Err("no param or result is ever null: test for one with has(params.x)".to_owned()),
        LiteralValue::Bytes(_) | LiteralValue::UInt(_) => {
            Err("bytes and unsigned numbers are not supported".to_owned())
        }
    }
}

fn quantifier(operator: &str) -> Option<Quantifier> {
    match operator {
        operators::LOGICAL_OR => Some(Quantifier::Any),
        operators::LOGICAL_AND => Some(Quantifier::All),
        _ => None,
    }
}

/// The parser names an operator such as `<` as `_<_`.
fn binary(name: &str, operands: Box<[Expression; 2]>) -> Converted {
    let symbol = name.trim_matches('_');
    match (quantifier(name), symbol.parse(), symbol.parse()) {
        (Some(quantifier), ..) => Ok(Expression::Logic(quantifier, operands)),
        (_, Ok(comparison), _) => Ok(Expression::Compare(comparison, operands)),
        (.., Ok(arithmetic)) => Ok(Expression::Calculate(arithmetic, operands)),
        _ if name == operators::IN => Ok(Expression::In(operands)),
        _ => Err(format!("the operator {symbol} is not supported")),
    }
}

fn bad_call_message(name: &str) -> String {
    let known = [Function::VARIANTS, Search::VARIANTS, &["matches", "has", "exists", "all"]].concat();
    let usage = match name {
        "has" => "has(params.x)".to_owned(),
        "exists" | "all" => format!(r#"results.build.tags.{name}(tag, tag == "a")"#),
        "trim" | "lowerAscii" => format!("params.x.{name}()"),
        _ if Function::VARIANTS.contains(&name) => format!("{name}(params.x)"),
        _ if known.contains(&name) => format!(r#"params.x.{name}("a")"#),
        _ => {
            let name = abridge(name, 63);
            let hint = suggestion_or(&name, &known, &format!("; the functions are {}", known.join(", ")));
            return format!("there is no function {name}{hint}");
        }
    };
    format!("{name} has the wrong arguments: write it as in {usage}")
}
