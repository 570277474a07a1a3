"""The GPU back end. A worker writes its pictures' passes down as `tasks`, which one kernel runs."""
