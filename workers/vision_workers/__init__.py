"""The Celery worker, its supervisor and the job process."""
