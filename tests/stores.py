"""Looks into a project's store from the outside, wherever it is."""

import os
import shutil
import uuid


class DirectoryStore:
    def __init__(self, project):
        self.root = project.dir / ".oarlock"

    def sizes(self, prefix):
        files = (file for file in (self.root / prefix).rglob("*") if file.is_file())
        return {str(file.relative_to(self.root)): file.stat().st_size for file in files}

    def read(self, key):
        return (self.root / key).read_bytes()

    def write(self, key, data):
        self.delete(key)
        (self.root / key).parent.mkdir(exist_ok=True)
        (self.root / key).write_bytes(data)

    def delete(self, key):
        (self.root / key).unlink(missing_ok=True)

    def move_to_another_machine(self):
        pass


class BucketStore:
    def __init__(self, project):
        import boto3

        self.client = boto3.client(
            "s3",
            endpoint_url=os.environ["AWS_ENDPOINT_URL"],
            aws_access_key_id=os.environ["AWS_ACCESS_KEY_ID"],
            aws_secret_access_key=os.environ["AWS_SECRET_ACCESS_KEY"],
        )
        self.prefix = f"{uuid.uuid4().hex}/"
        self.url = project.env["OARLOCK_STORE"] = f"s3://test/{self.prefix}"
        self._mirrors = project.base / "cache/oarlock"

    def sizes(self, prefix):
        pages = self.client.get_paginator("list_objects_v2").paginate(
            Bucket="test", Prefix=self.prefix + prefix
        )
        return {
            each["Key"].removeprefix(self.prefix): each["Size"]
            for page in pages
            for each in page.get("Contents", ())
        }

    def read(self, key):
        return self.client.get_object(Bucket="test", Key=self.prefix + key)["Body"].read()

    def write(self, key, data):
        self.client.put_object(Bucket="test", Key=self.prefix + key, Body=data)

    def delete(self, key):
        self.client.delete_object(Bucket="test", Key=self.prefix + key)

    def move_to_another_machine(self):
        """What follows must come from the bucket."""
        shutil.rmtree(self._mirrors)
