"""A run or an entry as a record of Every Eval Ever, the shared format for evaluation results."""

import json
import re
import time
import uuid
from collections.abc import Iterator, Mapping
from dataclasses import replace
from math import isfinite
from pathlib import Path
from typing import Any

from kbench.core import shipped
from kbench.core.citations import sources_of
from kbench.core.documents import canonical_sha256, read_json, write_json
from kbench.core.errors import CheckFailed, KbenchError, choices
from kbench.core.files import sha256
from kbench.core.summary import Result, Summary
from kbench.leaderboard.entry import ENTRY, Entry, check_name, read_entry
from kbench.leaderboard.reproduce import command_of
from kbench.leaderboard.scrubbing import public_json, public_model, public_text
from kbench.suites.base import headlines_of, impossible_scores

SCHEMA_VERSION = "0.3.0"
RELATIONSHIPS = ("first_party", "third_party", "collaborative", "other")


def write_record(
    result: Result, origin: Path, output: Path, *, name: str | None, who: str | None, relationship: str | None
) -> Path:
    """Write `output`/data/BENCHMARK/DEVELOPER/MODEL/UUID.json, where the format's data store keeps it."""
    if relationship not in (None, *RELATIONSHIPS):
        raise KbenchError(
            f"--relationship: {relationship!r} is unknown. {choices(relationship, RELATIONSHIPS)}"
        )
    if faults := [f"{origin}: {check.detail}" for check in impossible_scores(result)]:
        raise CheckFailed(faults)
    entry = read_entry(origin) if (origin / ENTRY).is_file() else None
    result = replace(result, summary=replace(result.summary, model=public_model(result.summary.model)))
    summary, benchmark = result.summary, _benchmark(result)
    model = _model_info(summary, _model_id(summary, name, origin))
    record = {
        "source_metadata": _source_metadata(result, entry, who, relationship),
        "eval_library": _library(summary),
        "model_info": model,
        "evaluation_results": [*_headlines(result, benchmark), *_metrics(result, benchmark)],
    }
    if finished := summary.provenance.get("finished"):
        record["evaluation_timestamp"] = str(finished)
    # From the content, so that exporting again replaces the file, and the store counts no result twice.
    file = uuid.UUID(sha256(json.dumps([model, record["evaluation_results"]]).encode())[:32], version=4)
    head = {
        "schema_version": SCHEMA_VERSION,
        "evaluation_id": f"{benchmark}/{model['id']}/{file}",
        "retrieved_timestamp": str(int(time.time())),
    }
    write_json(path := output.joinpath("data", benchmark, model["id"], f"{file}.json"), {**head, **record})
    return path


def _benchmark(result: Result) -> str:
    """Readers pool results by this name, so a variant or a deviation must not pass for the protocol."""
    protocol = result.protocol
    file = shipped.protocols().get(protocol.id)
    released = file and canonical_sha256(read_json(file)) == protocol.sha256
    marks = [] if released else [f"variant-{protocol.sha256[:8]}"]
    return _slug("-".join(["kbench", protocol.id, *marks, *result.summary.deviations.labels()]))


def _slug(text: str) -> str:
    return re.sub(r"[^A-Za-z0-9_.]+", "-", text).strip("-.")


def _hub_id(summary: Summary) -> str | None:
    """A folder's path looks like a hub's name, but only the hub gives a revision."""
    stated = summary.provenance.get("model")
    if not isinstance(stated, dict) or not stated.get("revision"):
        return None
    backend, _, name = summary.model.spec.partition(":")
    if summary.model.kind == "builtin":
        name = str(stated.get("model", ""))
    elif summary.model.kind != "backend" or backend not in ("hf", "st"):
        return None
    return name if "/" in name else None


def _model_id(summary: Summary, name: str | None, origin: Path) -> str:
    name = name or _hub_id(summary)
    if not name and summary.model.kind == "builtin":
        name = f"kbench/{_slug(summary.model.id)[:64].strip('-.')}"
    if not name:
        raise KbenchError(f"{origin}: kbench cannot tell whose model this is. Give --name DEVELOPER/MODEL.")
    if len(parts := name.split("/")) != 2 or "data" in parts or "unknown" in parts:
        raise KbenchError(f"{name!r:.120} cannot name a model in this format. Give --name DEVELOPER/MODEL.")
    for part in parts:
        try:
            check_name(part)
        except KbenchError:
            raise KbenchError(
                f"{part!r:.120} cannot name a folder. Give --name DEVELOPER/MODEL, in letters, digits and ._-"
            ) from None
    return name


def _model_info(summary: Summary, model_id: str) -> dict[str, Any]:
    model = summary.model
    local = model.kind == "builtin" or model.spec.startswith(("hf:", "st:"))
    details = {
        "deployment_type": "self_deployed" if local else "unknown",
        "model_availability": "open_weights" if _hub_id(summary) else "unknown",
        "spec": model.spec,
        "options": model.options,
        "disclosures": public_json(dict(model.disclosures)),
        "fingerprint": model.fingerprint,
        "provenance": public_json(summary.provenance.get("model")),
    }
    developer = model_id.partition("/")[0]
    return {"name": model.id, "id": model_id, "developer": developer, "additional_details": _texts(details)}


def _source_metadata(
    result: Result, entry: Entry | None, who: str | None, relationship: str | None
) -> dict[str, Any]:
    summary, published = result.summary, bool(entry and entry.published)
    details: dict[str, Any] = {
        "protocol": summary.protocol,
        "protocol_sha256": summary.protocol_sha256,
        "deviations": summary.deviations.labels(),
        "audit": result.audit and ("passed" if result.audit.passed else "failed"),
        # No one command makes a group, and none made a published table.
        "command": None if published or result.replicates else command_of(summary, result.protocol),
    }
    if entry:
        details |= {"notes": entry.notes, "disclosures": entry.disclosures, "citation": entry.citation}
    return {
        "source_name": "kbench",
        "source_type": "documentation" if published else "evaluation_run",
        "source_organization_name": public_text(who or (entry.who if entry else "")) or "unknown",
        "evaluator_relationship": relationship or "other",
        "additional_details": _texts(details),
    }


def _library(summary: Summary) -> dict[str, Any]:
    if "kbench" not in summary.provenance:  # A published table, which other code made.
        return {"name": "unknown", "version": "unknown"}
    details = {key: summary.provenance.get(key) for key in ("code_sha256", "git_revision", "packages")}
    version = str(summary.provenance["kbench"])
    return {"name": "kbench", "version": version, "additional_details": _texts(details)}


def _metrics(result: Result, benchmark: str) -> Iterator[dict[str, Any]]:
    for key, metric in result.summary.by_key.items():
        rules, (low, high) = result.protocol.metrics[metric.name], metric.interval
        interval = {"lower": low, "upper": high, "confidence_level": 0.95, "method": metric.method}
        config = {
            "metric_name": metric.name,
            "metric_unit": "proportion",
            "lower_is_better": rules["direction"] == "lower",
            "min_score": 0,
            "max_score": 1,
            "additional_details": {"direction": rules["direction"], "unit": rules["unit"]},
        }
        score = {
            "score": metric.value,
            "uncertainty": {"confidence_interval": interval, "num_samples": metric.n},
        }
        if result.replicates:
            score["details"] = _texts({"seeds": [run.summary.by_key[key].value for run in result.replicates]})
        source = _source_data(result, benchmark, [metric.task])
        yield _row(result, f"{benchmark}/{metric.task}", metric.name, source, config, score)


def _headlines(result: Result, benchmark: str) -> Iterator[dict[str, Any]]:
    for headline in headlines_of(result):
        # The format has no way to say "at least", and a bound would be read as the value.
        if headline.censored or not headline.ranks:
            continue
        fraction = headline.kind == "fraction"
        config = {
            "metric_name": headline.title,
            "evaluation_description": headline.about,
            **({"metric_unit": "proportion"} if fraction else {}),
            "lower_is_better": False,
            "min_score": 0,
            "max_score": 1 if fraction else "Infinity",
        }
        score: dict[str, Any] = {"score": headline.value, "details": {"shown": str(headline)}}
        if headline.interval and all(map(isfinite, headline.interval)):
            low, high = headline.interval
            score["uncertainty"] = {
                "confidence_interval": {"lower": low, "upper": high, "confidence_level": 0.95}
            }
        source = _source_data(result, benchmark, result.protocol.tracks[headline.track])
        yield _row(result, f"{benchmark}/track/{headline.track}", headline.name, source, config, score)


def _row(
    result: Result,
    evaluation: str,
    metric: str,
    source: Mapping[str, Any],
    config: Mapping[str, Any],
    score: Mapping[str, Any],
) -> dict[str, Any]:
    metric_id = f"kbench.{result.protocol.document['suite']}.{metric}"
    return {
        "evaluation_result_id": f"{evaluation}/{metric}",
        "evaluation_name": evaluation,
        "source_data": source,
        "metric_config": {"metric_id": metric_id, "score_type": "continuous", **config},
        "score_details": score,
    }


def _source_data(result: Result, benchmark: str, tasks: list[str]) -> dict[str, Any]:
    urls = [public_text(source["url"]) for source in sources_of(result.protocol, tasks) if "url" in source]
    digest = result.summary.data_sha256.get(tasks[0]) if len(tasks) == 1 else None
    return {
        "dataset_name": benchmark,
        **({"source_type": "url", "url": urls} if urls else {"source_type": "other"}),
        "additional_details": _texts({"data_sha256": digest}),
    }


def _texts(details: Mapping[str, Any]) -> dict[str, str]:
    """The format takes only text as details."""
    given = {key: value for key, value in details.items() if value}
    return {k: v if isinstance(v, str) else json.dumps(v, ensure_ascii=False) for k, v in given.items()}
