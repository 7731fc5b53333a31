"""Chooses an incident's `device`: the one device that an operator should investigate."""

from edgeward.base.addresses import format_ip, format_mac
from edgeward.detection.incidents.incident import Incident


def assign_device(incident: Incident) -> None:
    """Set the `device` and `mac` of `incident`, which has flows.

    A flood's device is the local device that sent most of it, and otherwise its victim. It can change as the
    flood goes on. Any other incident keeps its first device: the source if it is local, otherwise the target.
    """
    sample = incident.samples[0]
    if incident.has_main_sender:
        address, mac = incident.main_sender, incident.main_sender_mac
    elif incident.flood_weight:
        address, mac = sample.target, sample.macs[1]
    elif incident.id:
        return
    elif sample.is_source_local and len(incident.sources) == 1:
        has_source_profile = sample.device_address != sample.target
        address, mac = sample.device_address if has_source_profile else sample.source, sample.macs[0]
    elif len(incident.targets) == 1:
        address, mac = sample.target, sample.macs[1]
    else:
        address, mac = sample.source if len(incident.sources) == 1 else incident.subject, 0
    incident.device, incident.mac = format_ip(address), format_mac(mac)


def has_local_source(incident: Incident) -> bool:
    """Return whether the flows of `incident` come from the site's own devices."""
    return bool(incident.senders) or incident.samples[0].is_source_local
