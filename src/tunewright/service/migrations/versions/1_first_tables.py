"""The first tables."""

import sqlalchemy as sa
from alembic import op

revision, down_revision = "1", None


def upgrade() -> None:
    op.create_table(
        "tunewright_claims",
        sa.Column("host", sa.String, primary_key=True),
        sa.Column("device", sa.String, primary_key=True),
        sa.Column("job", sa.String, nullable=False),
    )
    op.create_table(
        "tunewright_commits",
        sa.Column("repository", sa.String, primary_key=True),
        sa.Column("branch", sa.String, primary_key=True),
        sa.Column("number", sa.Integer, primary_key=True),
        sa.Column("id", sa.String, nullable=False),
        sa.Column("summary", sa.String, nullable=False),
        sa.Column("created_at", sa.DateTime, nullable=False),
    )
    op.create_index("ix_tunewright_commits_id", "tunewright_commits", ["id"])
    op.create_table(
        "tunewright_documents",
        sa.Column("kind", sa.String, primary_key=True),
        sa.Column("namespace", sa.String, primary_key=True),
        sa.Column("name", sa.String, primary_key=True),
        sa.Column("project", sa.String),
        sa.Column("created_at", sa.DateTime, nullable=False),
        sa.Column("updated_at", sa.DateTime, nullable=False),
        sa.Column("body", sa.JSON, nullable=False),
    )
    op.create_index("tunewright_documents_by_age", "tunewright_documents", ["kind", "created_at", "namespace", "name"])
    op.create_table(
        "tunewright_files",
        sa.Column("repository", sa.String, primary_key=True),
        sa.Column("branch", sa.String, primary_key=True),
        sa.Column("path", sa.String, primary_key=True),
        sa.Column("added", sa.Integer, primary_key=True),
        sa.Column("removed", sa.Integer),
        sa.Column("digest", sa.String, nullable=False),
        sa.Column("size", sa.BigInteger, nullable=False),
    )
    op.create_index("tunewright_files_by_digest", "tunewright_files", ["digest"])
    op.create_table(
        "tunewright_home",
        sa.Column("id", sa.String, primary_key=True),
    )
    op.create_table(
        "tunewright_jobs",
        sa.Column("id", sa.String, primary_key=True),
        sa.Column("created_at", sa.DateTime, nullable=False),
        sa.Column("updated_at", sa.DateTime, nullable=False),
        sa.Column("status", sa.String),
        sa.Column("namespace", sa.String),
        sa.Column("project", sa.String),
        sa.Column("base_model", sa.String),
        sa.Column("dataset", sa.String),
        sa.Column("training_type", sa.String),
        sa.Column("finetuning_type", sa.String),
        sa.Column("stage", sa.String),
        sa.Column("waits_for", sa.String),
        sa.Column("output_model", sa.String),
        sa.Column("target", sa.String),
        sa.Column("teacher", sa.String),
        sa.Column("epochs", sa.Integer),
        sa.Column("batch_size", sa.Integer),
        sa.Column("log_every_n_steps", sa.Integer),
        sa.Column("accepted", sa.JSON, nullable=False),
        sa.Column("state", sa.JSON, nullable=False),
        sa.Column("order", sa.JSON, nullable=False),
        sa.Column("metrics", sa.JSON),
    )
    covering = ["training_type", "finetuning_type", "epochs", "batch_size", "log_every_n_steps"]
    op.create_index("tunewright_jobs_by_age", "tunewright_jobs", ["created_at", "id", *covering])
    op.create_index("tunewright_jobs_by_status", "tunewright_jobs", ["status", "created_at", "id", *covering])
    for name in ("base_model", "dataset", "namespace", "project"):
        op.create_index(
            f"tunewright_jobs_by_{name}", "tunewright_jobs", [name, "created_at", "id", "status", *covering]
        )
    op.create_index("tunewright_jobs_by_output", "tunewright_jobs", ["output_model"])
    op.create_index("tunewright_jobs_by_stage", "tunewright_jobs", ["stage", "updated_at"])
