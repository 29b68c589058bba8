"""A real S3 server on loopback."""

import contextlib
import json
import os
import uuid

import boto3
import pytest
import requests

from modelyard.system.processes import free_port
from tests.cluster.programs import program, server, until_up

ROOT_KEYS = {"AWS_ACCESS_KEY_ID": "test-user", "AWS_SECRET_ACCESS_KEY": "test-password"}


class S3Server:
    def __init__(self, url):
        self.url = url
        self.client = self.connect("s3")

    def connect(self, service, keys=ROOT_KEYS):
        return boto3.client(
            service,
            endpoint_url=self.url,
            region_name="us-east-1",
            **{name.lower(): value for name, value in keys.items()},
        )

    def settings(self):
        """For a bucket that does not exist yet."""
        bucket = f"b{uuid.uuid4().hex[:12]}"
        return {"s3_bucket": bucket, "s3_endpoint": self.url, "s3_region": "us-east-1"}

    def objects(self, bucket):
        pages = self.client.get_paginator("list_objects_v2").paginate(Bucket=bucket)
        return [entry["Key"] for page in pages for entry in page.get("Contents", ())]

    def uploads(self, bucket, path):
        return self.client.list_multipart_uploads(Bucket=bucket, Prefix=path).get("Uploads", [])

    def keys_for(self, *actions, denied_on=None):
        """Variables with keys that allow only these actions, and none of them on `denied_on`."""
        allow = {"Effect": "Allow", "Action": list(actions), "Resource": ["arn:aws:s3:::*"]}
        deny = {"Effect": "Deny", "Action": ["s3:*"], "Resource": [f"arn:aws:s3:::{denied_on}"]}
        policy = {"Version": "2012-10-17", "Statement": [allow, deny] if denied_on else [allow]}
        keys = self.connect("sts").assume_role(
            RoleArn="arn:minio:iam:::role/test", RoleSessionName="test", Policy=json.dumps(policy)
        )["Credentials"]
        return {
            "AWS_ACCESS_KEY_ID": keys["AccessKeyId"],
            "AWS_SECRET_ACCESS_KEY": keys["SecretAccessKey"],
            "AWS_SESSION_TOKEN": keys["SessionToken"],
        }


@contextlib.contextmanager
def running_s3(folder):
    """Also puts the server's keys into the environment, in place of any that the user has."""
    address, log = f"127.0.0.1:{free_port()}", folder / "minio.log"
    environment = {
        "HOME": str(folder),
        "PATH": os.defpath,
        "MINIO_ROOT_USER": ROOT_KEYS["AWS_ACCESS_KEY_ID"],
        "MINIO_ROOT_PASSWORD": ROOT_KEYS["AWS_SECRET_ACCESS_KEY"],
        "MINIO_BROWSER": "off",
        "MINIO_UPDATE": "off",
    }
    command = [program("minio"), "server", folder / "data", "--address", address, "--quiet"]
    with server(command, log, env=environment) as process, pytest.MonkeyPatch.context() as patch:
        for name in [name for name in os.environ if name.startswith("AWS_")]:
            patch.delenv(name)
        files = dict.fromkeys(("AWS_CONFIG_FILE", "AWS_SHARED_CREDENTIALS_FILE"), os.devnull)
        for name, value in (ROOT_KEYS | files | {"AWS_EC2_METADATA_DISABLED": "true"}).items():
            patch.setenv(name, value)
        until_up(process, log, lambda: requests.get(f"http://{address}/minio/health/cluster").ok)
        yield S3Server(f"http://{address}")
