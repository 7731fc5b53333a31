"""Groups flagged flows into incidents, applies mutes and the alert budget, and builds alerts."""
