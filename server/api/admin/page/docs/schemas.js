// Showing a JSON schema as a list of fields, which open one level at a time.

const BOUNDS = {
  minimum: "at least", exclusiveMinimum: "above", maximum: "at most", exclusiveMaximum: "below",
  minItems: "fewest items:", maxItems: "most items:", default: "default",
};

let spec;

function resolved(schema) {
  return schema.$ref ? { ...spec.components.schemas[schema.$ref.split("/").pop()], ...schema, $ref: null } : schema;
}

// Null is left out, since every optional field takes it.
function alternativesOf(schema) {
  const own = resolved(schema), listed = own.anyOf ?? own.oneOf;
  return listed ? listed.flatMap(alternativesOf) : own.type === "null" ? [] : [own];
}

function typeOf(schema, depth = 0) {
  const names = alternativesOf(schema).flatMap((each) => {
    if (each.enum || "const" in each) return (each.enum ?? [each.const]).map((value) => JSON.stringify(value));
    if (each.type === "array") return each.items && depth < 3 ? `list of (${typeOf(each.items, depth + 1)})` : "list";
    const bounds = Object.keys(BOUNDS).filter((name) => (each[name] ?? null) !== null);
    const limits = bounds.map((name) => `${BOUNDS[name]} ${JSON.stringify(each[name])}`).join(", ");
    return each.properties ? each.title ?? "object" : `${each.type ?? "any"}${limits && ` (${limits})`}`;
  });
  return [...new Set(names)].join(" | ") || "null";
}

// The objects with fields of their own that a value may be, or list.
function objectsIn(schema, depth = 0) {
  const objects = alternativesOf(schema).flatMap(
    (each) => each.properties ? [each] : each.items && depth < 3 ? objectsIn(each.items, depth + 1) : [],
  );
  return [...new Map(objects.map((each) => [each.title ?? each, each])).values()];
}

function fieldList(fields) {
  const list = element("ul", "fields");
  list.append(...[...fields].sort((one, other) => Boolean(other.required) - Boolean(one.required)).map(fieldItem));
  return list;
}

function fieldsOf({ properties, required = [] }) {
  return Object.entries(properties).map(([name, schema]) => ({ name, schema, required: required.includes(name) }));
}

function fieldItem({ name, schema = {}, required }) {
  const item = element("li", ""), objects = objectsIn(schema);
  const line = [element("code", "", name), ...(required ? [element("span", "required", "required")] : [])];
  line.push(element("span", "faint", [typeOf(schema), schema.description].filter(Boolean).join(". ")));
  item.append(...(objects.length ? [disclosure("", line, () => objectLists(objects))] : line));
  return item;
}

function objectLists(objects) {
  const headingOf = (object) => objects.length > 1 ? [element("p", "faint", object.title)] : [];
  return objects.flatMap((object) => [...headingOf(object), fieldList(fieldsOf(object))]);
}

// Its content is made when it is first opened, since a schema may hold itself.
function disclosure(className, line, makeContent) {
  const details = element("details", className), summary = element("summary", "");
  summary.append(...line);
  details.append(summary);
  details.addEventListener("toggle", () => details.append(...makeContent()), { once: true });
  return details;
}
