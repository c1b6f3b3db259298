"""Alembic's entry point. `Database.upgrade` passes in a connection that already holds the lock."""

from alembic import context

from vision_cli.store.tables import metadata

context.configure(
    connection=context.config.attributes["connection"],
    target_metadata=metadata,
    transactional_ddl=True,
    render_as_batch=True,
)
with context.begin_transaction():
    context.run_migrations()
