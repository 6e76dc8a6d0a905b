"""How what was stored in formats 1 to 3 is read today.

They kept one dictionary of `notes`, where format 4 has the records `roles` and `notes`.
"""

from jaxreg.model.archive import Contents, Header

_FIRST_WITH_ROLES = 4


def roles_and_notes(notes: Header, offset: bool, has_means: bool) -> Header:
    """The two records, by name. `offset` says whether the fit had an offset or an exposure.

    The features' means came with format 3, and so tell whether a model was fitted before it.
    """
    exposure = notes.get("exposure") or False
    roles = {
        "target": notes.get("target"),
        "event": notes.get("event"),
        "event_value": notes.get("event_value"),
        "weights": notes.get("weighted_by") or False,
        "offset": notes.get("offset") or (offset and not exposure),
        "exposure": exposure,
        "strata": notes.get("strata") or False,
        "entry": notes.get("entry") or False,
        "stratum_names": notes.get("stratum_names"),
        "offset_replaces_exposure": bool(exposure) and not has_means,
    }
    others = {
        "plan": notes.get("plan"),
        "chosen_penalty": notes.get("chosen"),
        "band_names": notes.get("groups"),
        "weights_are_ambiguous": "weights" in notes,
        "assumed": notes.get("assumed", []),
        "spelling": notes.get("spelling"),
    }
    return {"roles": roles, "notes": others}


def upgraded(contents: Contents) -> Contents:
    """A file's contents as the current format would hold them."""
    header, arrays = contents
    if header["version"] >= _FIRST_WITH_ROLES:
        return contents
    header = dict(header)
    header |= roles_and_notes(header["notes"], header.pop("offset"), "mean" in arrays)
    return Contents(header=header, arrays=arrays)
