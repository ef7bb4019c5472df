//! Refuses a condition that names what cannot exist, or whose types can never fit.

use strum::VariantNames;

use super::expression::{Arithmetic, Comparison, Expression, Function};
use super::variables::KnownNames;
use crate::api::names::{abridge, suggestion_or};
use crate::api::{InputType, Outcome};

/// What is known of a value before there is one.
#[derive(Clone, Debug, PartialEq)]
enum Type {
    Boolean,
    Integer,
    Double,
    Text,
    List(Box<Type>),
    Params,
    Results,
    /// The results of one stage.
    Stage,
    /// One result: a string, a list of strings or a map of strings.
    Result,
    Unknown,
}

impl Type {
    /// Whether a value of this type may turn out to be of the `other`.
    fn may_be(&self, other: &Self) -> bool {
        match (self, other) {
            (Self::Unknown, _) | (_, Self::Unknown) | (Self::Result, Self::Text) | (Self::Text, Self::Result) => true,
            (Self::Result, Self::List(item)) | (Self::List(item), Self::Result) => item.may_be(&Self::Text),
            (Self::List(one), Self::List(other)) => one.may_equal(other),
            _ => self == other,
        }
    }

    fn may_equal(&self, other: &Self) -> bool {
        self.is_number() && other.is_number() || !self.is_map() && !other.is_map() && self.may_be(other)
    }

    fn is_number(&self) -> bool {
        matches!(self, Self::Integer | Self::Double)
    }

    fn is_map(&self) -> bool {
        matches!(self, Self::Params | Self::Results | Self::Stage)
    }

    fn is_scalar(&self) -> bool {
        !self.is_map() && !matches!(self, Self::List(_))
    }

    /// The type of a list's items, or of a map's keys.
    fn item(&self) -> Option<Self> {
        match self {
            Self::List(item) => Some((**item).clone()),
            Self::Params | Self::Results | Self::Stage | Self::Result => Some(Self::Text),
            Self::Unknown => Some(Self::Unknown),
            Self::Boolean | Self::Integer | Self::Double | Self::Text => None,
        }
    }

    /// The type of a value that has either type.
    fn or(self, other: &Self) -> Self {
        if self == *other { self } else { Self::Unknown }
    }

    fn name(&self) -> &'static str {
        match self {
            Self::Boolean => "a boolean",
            Self::Integer => "an integer",
            Self::Double => "a double",
            Self::Text => "a string",
            Self::List(_) => "a list",
            Self::Params | Self::Results | Self::Stage => "a map",
            Self::Result => "text",
            Self::Unknown => "a value",
        }
    }
}

pub fn check(condition: &Expression, names: &KnownNames) -> Result<(), String> {
    Checker { names, item: Type::Unknown }.require(condition, &Type::Boolean)
}

/// Refuses to compare `params._outcome` with a string that is no outcome.
fn check_outcome(variable: &Expression, value: &Expression) -> Result<(), String> {
    let is_outcome = matches!(
        variable,
        Expression::Member { of, key } if matches!(**of, Expression::Params) && key.as_text() == Some("_outcome")
    );
    match value.as_text().filter(|text| is_outcome && !Outcome::VARIANTS.contains(text)) {
        Some(text) => {
            Err(format!("_outcome is never {:?}: it is one of {}", abridge(text, 63), Outcome::VARIANTS.join(", ")))
        }
        None => Ok(()),
    }
}

/// An expression with its type, for checks whose messages name it.
struct Typed<'a>(&'a Expression, Type);

impl Typed<'_> {
    fn describe(&self) -> String {
        self.0.path().map_or_else(|| self.1.name().to_owned(), |path| format!("{path} ({})", self.1.name()))
    }

    /// How to make this fit where `wanted` is needed, to end a message.
    fn fix(&self, wanted: &Type) -> String {
        let Some(path) = self.0.path() else { return String::new() };
        let or_declare =
            |kind| if path.starts_with("params") { format!(", or declare {kind} input") } else { String::new() };
        match (&self.1, wanted) {
            (Type::Text | Type::Result, Type::Boolean) => {
                format!(r#": write {path} == "true"{}"#, or_declare("a boolean"))
            }
            (Type::Text | Type::Result, Type::Integer) => format!(": write int({path}){}", or_declare("an integer")),
            (Type::Text | Type::Result, Type::Double) => format!(": write double({path})"),
            (Type::Boolean | Type::Integer, Type::Text) => format!(": write string({path})"),
            _ => String::new(),
        }
    }

    fn misfit(&self, needed: &str) -> String {
        format!("{needed} is needed in place of {}", self.describe())
    }

    fn item(&self) -> Result<Type, String> {
        self.1.item().ok_or_else(|| self.misfit("a list or a map"))
    }
}

type Checked = Result<Type, String>;

struct Checker<'a> {
    names: &'a KnownNames<'a>,
    /// The type of the variable of the enclosing `exists` or `all`.
    item: Type,
}

impl Checker<'_> {
    fn type_of(&self, expression: &Expression) -> Checked {
        let boolean = |()| Type::Boolean;
        match expression {
            Expression::Boolean(_) => Ok(Type::Boolean),
            Expression::Integer(_) => Ok(Type::Integer),
            Expression::Double(_) => Ok(Type::Double),
            Expression::Text(_) => Ok(Type::Text),
            Expression::Params => Ok(Type::Params),
            Expression::Results => Ok(Type::Results),
            Expression::Item => Ok(self.item.clone()),
            Expression::List(items) => self.list(items),
            Expression::Member { of, key } => self.member(of, key),
            Expression::Has { of, key } => self.entry(&self.typed(of)?, Some(key)).map(|_| Type::Boolean),
            Expression::Not(operand) => self.require(operand, &Type::Boolean).map(boolean),
            Expression::Negate(operand) => self.negation(operand),
            Expression::Logic(_, operands) => self.require_both(operands, &Type::Boolean).map(boolean),
            Expression::Choice(parts) => self.choice(parts),
            Expression::In(operands) => self.membership(operands).map(boolean),
            Expression::Compare(comparison, operands) => self.comparison(*comparison, operands).map(boolean),
            Expression::Calculate(arithmetic, operands) => self.calculation(*arithmetic, operands),
            Expression::Call(function, argument) => self.call(*function, argument),
            Expression::Search(_, operands) => self.require_both(operands, &Type::Text).map(boolean),
            Expression::Matches(text, _) => self.require(text, &Type::Text).map(boolean),
            Expression::Loop { over, test, .. } => Checker { names: self.names, item: self.typed(over)?.item()? }
                .require(test, &Type::Boolean)
                .map(boolean),
        }
    }

    fn typed<'e>(&self, expression: &'e Expression) -> Result<Typed<'e>, String> {
        Ok(Typed(expression, self.type_of(expression)?))
    }

    fn require(&self, expression: &Expression, wanted: &Type) -> Result<(), String> {
        let found = self.typed(expression)?;
        if found.1.may_be(wanted) { Ok(()) } else { Err(found.misfit(wanted.name()) + &found.fix(wanted)) }
    }

    fn require_both(&self, [left, right]: &[Expression; 2], wanted: &Type) -> Result<(), String> {
        self.require(left, wanted)?;
        self.require(right, wanted)
    }

    fn list(&self, items: &[Expression]) -> Checked {
        let mut types = items.iter().map(|item| self.type_of(item));
        let mut common = types.next().unwrap_or(Ok(Type::Unknown))?;
        for next in types {
            let next = next?;
            if !common.may_equal(&next) {
                return Err(format!("a list mixes {} and {}: give its items one type", common.name(), next.name()));
            }
            common = common.or(&next);
        }
        Ok(Type::List(Box::new(common)))
    }

    fn member(&self, of: &Expression, key: &Expression) -> Checked {
        let of = self.typed(of)?;
        match &of.1 {
            Type::List(item) => self.require(key, &Type::Integer).map(|()| (**item).clone()),
            Type::Result | Type::Unknown => self.type_of(key).and_then(|_| self.entry(&of, None)),
            _ => self.require(key, &Type::Text).and_then(|()| self.entry(&of, key.as_text())),
        }
    }

    /// The type of an entry of a map. `key` is `None` if it is computed.
    fn entry(&self, map: &Typed, key: Option<&str>) -> Checked {
        match (&map.1, key) {
            (Type::Params, _) => self.param(key),
            (Type::Results, Some(stage)) if !self.names.stages.contains(stage) => Err(self.unseen_stage_message(stage)),
            (Type::Results, _) => Ok(Type::Stage),
            (Type::Stage, _) => Ok(Type::Result),
            (Type::Result, _) => Ok(Type::Text),
            (Type::Unknown, _) => Ok(Type::Unknown),
            _ => Err(format!("{} has no fields", map.describe())),
        }
    }

    fn param(&self, name: Option<&str>) -> Checked {
        let Some(declared) = &self.names.params else { return Ok(Type::Text) };
        let Some(name) = name else { return Ok(Type::Unknown) };
        match declared.get(name) {
            Some(InputType::String) => Ok(Type::Text),
            Some(InputType::Integer) => Ok(Type::Integer),
            Some(InputType::Boolean) => Ok(Type::Boolean),
            None => {
                let name = abridge(name, 63);
                let hint = suggestion_or(&name, declared.keys(), ": add it to spec.inputs");
                Err(format!("param {} is not declared{hint}", name.escape_debug()))
            }
        }
    }

    fn unseen_stage_message(&self, stage: &str) -> String {
        let stage = abridge(stage, 63);
        let hint = suggestion_or(&stage, &self.names.stages, ": check the name, or add it to needs");
        format!("results has only the stages that this one comes after, and {} is not one{hint}", stage.escape_debug())
    }

    fn negation(&self, operand: &Expression) -> Checked {
        match self.typed(operand)? {
            Typed(_, found @ (Type::Integer | Type::Double | Type::Unknown)) => Ok(found),
            other => Err(other.misfit("a number") + &other.fix(&Type::Integer)),
        }
    }

    fn choice(&self, [test, then, otherwise]: &[Expression; 3]) -> Checked {
        self.require(test, &Type::Boolean)?;
        let then = self.type_of(then)?;
        let otherwise = self.type_of(otherwise)?;
        match (&then, &otherwise) {
            // As in `has(results.a.b) ? results.a.b : ""`.
            (Type::Result, Type::Text) | (Type::Text, Type::Result) => Ok(Type::Result),
            _ if then.may_be(&otherwise) => Ok(then.or(&otherwise)),
            _ => Err(format!("? : gives {} or {}: give both one type", then.name(), otherwise.name())),
        }
    }

    fn membership(&self, [item, container]: &[Expression; 2]) -> Result<(), String> {
        let (item, container) = (self.typed(item)?, self.typed(container)?);
        if container.1 == Type::Text {
            return Err(container.misfit("a list or a map") + ": to search a string, use contains()");
        }
        check_comparable(&item, &Typed(&Expression::Item, container.item()?))?;
        if let Expression::List(values) = container.0 {
            values.iter().try_for_each(|value| check_outcome(item.0, value))?;
        }
        if container.1.is_map() {
            self.entry(&container, item.0.as_text())?;
        }
        Ok(())
    }

    fn comparison(&self, comparison: Comparison, [left, right]: &[Expression; 2]) -> Result<(), String> {
        let (left, right) = (self.typed(left)?, self.typed(right)?);
        check_comparable(&left, &right)?;
        check_outcome(left.0, right.0).and(check_outcome(right.0, left.0))?;
        let is_equality = matches!(comparison, Comparison::Equal | Comparison::NotEqual);
        if is_equality || left.1.is_scalar() && right.1.is_scalar() {
            return Ok(());
        }
        Err(format!("lists have no order, so {comparison} cannot compare them: compare their size()"))
    }

    fn calculation(&self, arithmetic: Arithmetic, [left, right]: &[Expression; 2]) -> Checked {
        let (left, right) = (self.typed(left)?, self.typed(right)?);
        let takes = |operand: &Type| match operand {
            Type::Integer | Type::Unknown => true,
            Type::Double => arithmetic != Arithmetic::Remainder,
            Type::Text | Type::Result | Type::List(_) => arithmetic == Arithmetic::Add,
            Type::Boolean | Type::Params | Type::Results | Type::Stage => false,
        };
        if takes(&left.1) && takes(&right.1) && left.1.may_be(&right.1) {
            return Ok(if left.1 == Type::Text || right.1 == Type::Text { Type::Text } else { left.1.or(&right.1) });
        }
        let fix = match (&left.1, &right.1) {
            (Type::Integer, Type::Double) | (Type::Double, Type::Integer) => ": convert one with double()".to_owned(),
            _ => fix_either(&left, &right),
        };
        Err(format!("{arithmetic} cannot take {} and {}{fix}", left.describe(), right.describe()))
    }

    fn call(&self, function: Function, argument: &Expression) -> Checked {
        let argument = self.typed(argument)?;
        let found = &argument.1;
        let is_text = found.may_be(&Type::Text);
        let (fits, gives) = match function {
            Function::Size => (is_text || !found.is_scalar(), Type::Integer),
            Function::Int => (is_text || found.is_number(), Type::Integer),
            Function::Double => (is_text || found.is_number(), Type::Double),
            Function::String => (found.is_scalar(), Type::Text),
            Function::Trim | Function::LowerAscii => (is_text, Type::Text),
        };
        if fits { Ok(gives) } else { Err(format!("{function}() cannot take {}", argument.describe())) }
    }
}

/// CEL would find values of two types unequal, and the stage would be skipped without a word.
fn check_comparable(left: &Typed, right: &Typed) -> Result<(), String> {
    if left.1.may_equal(&right.1) {
        return Ok(());
    }
    let is_written_text = |side: &Typed| side.1 == Type::Text && side.0.path().is_none();
    let is_typed_input = |side: &Typed| matches!(side.1, Type::Boolean | Type::Integer) && side.0.path().is_some();
    let fix = if is_typed_input(left) && is_written_text(right) || is_typed_input(right) && is_written_text(left) {
        ": remove the quotes".to_owned()
    } else {
        fix_either(left, right)
    };
    Err(format!("{} cannot be compared with {}{fix}", left.describe(), right.describe()))
}

fn fix_either(left: &Typed, right: &Typed) -> String {
    Some(left.fix(&right.1)).filter(|fix| !fix.is_empty()).unwrap_or_else(|| right.fix(&left.1))
}
