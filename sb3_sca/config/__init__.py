"""What users declare: conditions, schedules, plants and tasks."""
