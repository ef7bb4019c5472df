//! Renders a stage's Go template to one JSON value, within fixed bounds.
//!
//! Start at [`Template::render`], which takes three steps:
//!
//! 1. [`program`] parses the source and checks every name in it.
//! 2. [`eval`] runs it. The [`output`] keeps the template's own YAML apart from the values that it prints.
//! 3. [`yaml`] parses that output with [`placeholders`] in place of the values, and then puts the values back. The YAML
//!    parser never sees a param, so no param can change a document's shape.
//!
//! The last two steps charge their work to a [`budget`]. Nothing here reads a clock, the environment, a file or the
//! network.

mod budget;
mod error;
mod eval;
mod functions;
#[cfg(any(test, feature = "fuzz"))]
pub mod fuzz;
mod output;
mod param;
mod placeholders;
mod prescan;
mod program;
mod promql;
mod scope;
#[cfg(test)]
mod tests;
mod text;
mod value;
mod yaml;

use std::sync::Arc;
use std::thread;

use budget::Budget;
pub use error::{Error, reports_missing_param};
use error::{RenderError, Result};
pub use param::{Param, Params};
use program::Program;
use value::Value;

/// Parsing and evaluation recurse as deeply as their limits allow. This is several times what an
/// unoptimised build then needs; too little would abort the process. Untouched pages cost nothing.
const STACK_BYTES: usize = 32 << 20;

/// The most missing params that get a stand-in. Each costs one more render.
const MAX_STAND_INS: usize = 32;

/// A template that is known to parse.
///
/// It keeps the source and not the tree, which is many times larger and takes a deep stack to drop.
#[derive(Clone, Debug)]
pub struct Template {
    name: Arc<str>,
    source: Arc<str>,
}

impl Template {
    /// Checks the size and syntax of `source`, and every function, variable and template it names.
    pub fn parse(name: &str, source: &str) -> Result<Template, Error> {
        on_own_stack(|| Program::parse(source).map(drop)).map_err(|error| error.in_template(name))?;
        Ok(Template { name: name.into(), source: source.into() })
    }

    /// Skips the checks, for a source that has passed [`Template::parse`] before. An invalid one fails when rendered.
    pub fn from_checked_source(name: &str, source: Arc<str>) -> Template {
        Template { name: name.into(), source }
    }

    pub fn name(&self) -> &str {
        &self.name
    }

    /// The text that was given to [`Template::parse`].
    pub fn source(&self) -> &Arc<str> {
        &self.source
    }

    /// Renders a run before all of its params are known, so that it can be inspected. Each missing param that the
    /// template needs gets `stand_in` as its value.
    pub fn render_with_stand_ins(&self, mut params: Params, stand_in: &str) -> Option<serde_json::Value> {
        for _ in 0..MAX_STAND_INS {
            let error = match self.render(&params) {
                Ok(document) => return Some(document),
                Err(error) => error,
            };
            let mut path = error.missing_param()?.split('.');
            let (last, mut map) = (path.next_back()?, &mut params);
            for key in path {
                let entry = map.entry(key.to_owned()).or_insert_with(|| Param::Map(Params::new()));
                let Param::Map(inner) = entry else { return None };
                map = inner;
            }
            // The param is set already, so the template looks that name up in some other map.
            if map.insert(last.to_owned(), Param::Text(stand_in.to_owned())).is_some() {
                return None;
            }
        }
        None
    }

    /// The PromQL query that the template makes of `params`. No param can be more than a string in it.
    pub fn render_query(&self, params: &Params) -> Result<String, Error> {
        on_own_stack(|| {
            let output = eval::run(&Program::parse(&self.source)?, Value::from_params(params)?)?;
            promql::write(output.pieces(), &Budget::new())
        })
        .map_err(|error| error.in_template(&self.name))
    }

    /// The one YAML or JSON document that the template makes of `params`.
    pub fn render(&self, params: &Params) -> Result<serde_json::Value, Error> {
        on_own_stack(|| {
            let program = Program::parse(&self.source)?;
            let output = eval::run(&program, Value::from_params(params)?)?;
            let budget = Budget::new();
            let document = yaml::read(output.pieces(), &budget)?
                .ok_or_else(|| RenderError::new("it rendered no document; check the conditions around its content"))?;
            document.to_json()
        })
        .map_err(|error| error.in_template(&self.name))
    }
}

/// Runs `work` on a thread of its own, so that the size of the caller's stack never matters.
fn on_own_stack<T: Send>(work: impl FnOnce() -> Result<T> + Send) -> Result<T> {
    thread::scope(|scope| {
        thread::Builder::new()
            .name("template".into())
            .stack_size(STACK_BYTES)
            .spawn_scoped(scope, work)
            .map_err(|error| RenderError::new(format!("the hub could not start a thread: {error}")))?
            .join()
            .map_err(|_| RenderError::new("the renderer failed; please report this as a bug"))?
    })
}
