"""What every call passes through: access control, limits, metrics and error statuses."""
