//! A workflow as a tool that an executor can offer to models.

use super::Workflow;
use crate::types::{Error, Result};
use schemars::{JsonSchema, Schema, SchemaGenerator, generate::SchemaSettings};
use serde::de::DeserializeOwned;
use serde_json::{Map, Value, json};
use std::marker::PhantomData;

/// A workflow with what a model must know in order to call it, as [`Workflow::tool`] gives it.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct WorkflowTool {
    /// The workflow, for [`ToolCall::workflow`](crate::ToolCall::workflow).
    pub workflow: Workflow,
    /// Its doc comment.
    pub description: String,
    /// The JSON Schema of its input, or which parameter has none.
    pub schema: Result<Value>,
}

impl<T> Workflow<T> {
    /// The workflow as a tool, for `Models::tool` of workflow-agents. Its doc comment describes it
    /// to the model, and its parameters, which need [`JsonSchema`], are the arguments. The steps of
    /// a call nest under that call, and share the run's budget.
    ///
    /// ```
    /// use workflow_runtime::prelude::*;
    ///
    /// /// Finds out what is known about a topic.
    /// #[workflow]
    /// async fn research(ctx: &mut Ctx, topic: String) -> Result<String> {
    ///     ctx.agent(&Agent::new("researcher"), topic).await
    /// }
    ///
    /// let tool = research::workflow().tool();
    /// assert_eq!(tool.schema?["properties"]["topic"]["type"], "string");
    /// # Ok::<(), Error>(())
    /// ```
    pub fn tool(&self) -> WorkflowTool {
        let doc = self.plan().map(|plan| plan.doc).filter(|doc| !doc.is_empty());
        let description = doc.map_or_else(|| format!("Runs `{}`.", self.name()), Into::into);
        WorkflowTool { workflow: self.clone().output(), description, schema: self.input_schema() }
    }

    fn input_schema(&self) -> Result<Value> {
        let Some(plan) = self.plan() else {
            return Ok(json!({ "type": "object", "properties": {} }));
        };
        let mut settings = SchemaSettings::draft2020_12();
        settings.inline_subschemas = true;
        let mut generator = settings.into_generator();
        let (mut properties, mut required) = (Map::new(), Vec::new());
        for (param, describe) in plan.params.iter().zip((self.params)()) {
            let (schema, is_optional) = describe.ok_or_else(|| {
                Error::invalid(format_args!(
                    "the workflow `{}` cannot be a tool, because the type of `{}: {}` has no \
                     schema; derive `JsonSchema` for it",
                    plan.name, param.name, param.ty
                ))
            })?(&mut generator);
            properties.insert(param.name.into(), schema.into());
            required.extend((!is_optional).then_some(param.name));
        }
        let mut schema = json!({
            "type": "object", "properties": properties, "required": required,
            "additionalProperties": false,
        });
        // Only a type that contains itself is not inlined.
        let definitions = generator.take_definitions(true);
        if !definitions.is_empty() {
            schema["$defs"] = definitions.into();
        }
        Ok(schema)
    }
}

/// Gives a parameter's schema, and whether it may be left out.
pub type Describe = fn(&mut SchemaGenerator) -> (Schema, bool);

/// The type of a workflow's parameter. Method lookup finds this type's `describe` if that has a
/// schema, and otherwise goes on to [`NoSchema`]'s, so a workflow that is no tool needs none.
pub struct SchemaOf<T>(pub PhantomData<T>);

impl<T: JsonSchema + DeserializeOwned> SchemaOf<T> {
    /// It has one.
    pub fn describe(&self) -> Option<Describe> {
        // A parameter that is left out is read from `null`.
        Some(|generator| (generator.subschema_for::<T>(), T::deserialize(Value::Null).is_ok()))
    }
}

impl<T> std::ops::Deref for SchemaOf<T> {
    type Target = NoSchema;

    fn deref(&self) -> &NoSchema {
        &NoSchema
    }
}

/// The second stop of that lookup.
pub struct NoSchema;

impl NoSchema {
    /// It has none.
    pub fn describe(&self) -> Option<Describe> {
        None
    }
}
